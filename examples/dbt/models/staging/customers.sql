select * replace (churned = 1 as churned)
from {{ ref('raw_customers') }}
