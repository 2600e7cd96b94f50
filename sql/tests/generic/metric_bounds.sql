{# Tests for a duckopt_model. A metric that is unknown, or NULL for these rows, fails too. #}

{% test metric_floor(model, data, metric, floor, sample_weight=none, by=none) %}
  {{ duckopt.metric_outside(model, data, metric, '>= ' ~ floor, sample_weight=sample_weight, by=by) }}
{% endtest %}

{% test metric_ceiling(model, data, metric, ceiling, sample_weight=none, by=none) %}
  {{ duckopt.metric_outside(model, data, metric, '<= ' ~ ceiling, sample_weight=sample_weight, by=by) }}
{% endtest %}
