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

{% macro drift(model, data) -%}
  {{ duckopt.over_rows('duckopt_drift', model, data, kwargs) }}
{%- endmacro %}

{% macro calibration(model, data) -%}
  {{ duckopt.over_rows('duckopt_calibration', model, data, kwargs) }}
{%- endmacro %}

{% macro refit(model, data) -%}
  {{ duckopt.over_rows('duckopt_refit', model, data, kwargs) }}
{%- endmacro %}

{% macro rules(model, holdout=none) -%}
  {%- if holdout is none -%}
    (select * from duckopt_rules({{ duckopt.name_of(model) }}{{ duckopt.named_arguments(kwargs) }}))
  {%- else -%}
    {{ duckopt.over_rows('duckopt_rules', model, holdout, kwargs, 'holdout := ') }}
  {%- endif -%}
{%- endmacro %}

{% macro importance(model) -%}
  (select * from duckopt_importance({{ duckopt.name_of(model) }}))
{%- endmacro %}

{# Through a CTE, the data can be whatever ref() or source() renders, such as an external file. #}
{% macro over_rows(function, model, data, options, keyword='') -%}
  (
    select * from (
      with __duckopt_data as not materialized (select * from {{ data }})
      select * from {{ function }}(
        {{ duckopt.name_of(model) }}, {{ keyword }}'__duckopt_data'{{ duckopt.named_arguments(options) }}
      )
    )
  )
{%- endmacro %}

{# The rows, one per group, whose metric does not meet a condition. #}
{% macro metric_outside(model, data, metric, condition) %}
  select metrics.*, wanted.name as wanted
  from (select {{ duckopt.text(metric) }} as name) as wanted
  left join {{ duckopt.evaluate(model, data, **kwargs) }} as metrics on metrics.metric = wanted.name
  where (metrics.value {{ condition }}) is not true
{% endmacro %}
