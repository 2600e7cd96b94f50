{{ duckopt.rules(ref('churn_tree')) }}
