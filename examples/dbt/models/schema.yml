version: 2

models:
  - name: churn_tree
    description: Who is likely to leave. A new tree replaces the current one only if it passes the gate.
    data_tests:
      - duckopt.metric_floor:
          arguments: {data: ref('holdout'), metric: auc, floor: 0.75}

  - name: churn_scores
    description: The risk of each customer whose outcome is still open.
    columns:
      - name: customer_id
        data_tests: [unique, not_null]
      - name: leaf_id
        data_tests:
          - relationships:
              arguments: {to: ref('churn_rules'), field: leaf_id}
