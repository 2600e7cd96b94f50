select customer_id, predicted_churned, proba_true as risk, leaf_id
from {{ duckopt.predict(ref('churn_tree'), ref('customers')) }}
where churned is null
