name: churn
version: 1.0.0
config-version: 2
profile: churn

models:
  churn:
    +materialized: table
    staging:
      +materialized: view
