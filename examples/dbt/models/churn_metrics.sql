{{ duckopt.evaluate(ref('churn_tree'), ref('holdout')) }}
