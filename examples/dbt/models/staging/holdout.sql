-- A quarter of the customers whose outcome is known. Training never sees them.
select *
from {{ ref('customers') }}
where churned is not null and customer_id % 4 = 0
