{{ config(materialized='duckopt_model', meta={
    'target': 'churned', 'max_depth': 3,
    'gate': {'data': 'holdout', 'metric': 'auc', 'floor': 0.75, 'max_drop': 0.02},
}) }}

select * exclude (customer_id)
from {{ ref('customers') }}
anti join {{ ref('holdout') }} using (customer_id)
where churned is not null
