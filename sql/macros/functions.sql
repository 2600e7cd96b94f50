{# Each of these is a query in brackets: a whole model, or something to select from. #}

{% macro predict(model, data) -%}
  {{ duckopt.over_rows('duckopt_predict', model, data, kwargs) }}
{%- endmacro %}

{% macro evaluate(model, data) -%}
  {{ duckopt.over_rows('duckopt_evaluate', model, data, kwargs) }}
{%- endmacro %}

{% macro explain(model, data) -%}
  {{ duckopt.over_rows('duckopt_explain', model, data, kwargs) }}
{%- endmacro %}

{% macro rules(model) -%}
  (select * from duckopt_rules({{ duckopt.name_of(model) }}))
{%- endmacro %}

{% macro importance(model) -%}
  (select * from duckopt_importance({{ duckopt.name_of(model) }}))
{%- endmacro %}

{# Through a CTE, the data can be whatever ref() or source() renders, such as an external file. #}
{% macro over_rows(function, model, data, options) -%}
  (
    select * from (
      with __duckopt_data as not materialized (select * from {{ data }})
      select * from {{ function }}(
        {{ duckopt.name_of(model) }}, '__duckopt_data'{{ duckopt.named_arguments(options) }}
      )
    )
  )
{%- endmacro %}

{# The rows, one per group, whose metric does not meet a condition. #}
{% macro metric_outside(model, data, metric, condition, sample_weight) %}
  {% set options = {} if sample_weight is none else {'sample_weight': sample_weight} %}
  select figures.*, wanted.name as wanted
  from (select {{ duckopt.text(metric) }} as name) as wanted
  left join {{ duckopt.evaluate(model, data, **options) }} as figures on figures.metric = wanted.name
  where (figures.value {{ condition }}) is not true
{% endmacro %}
