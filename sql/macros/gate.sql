{# meta.gate: a new model is measured before it becomes the current one. #}

{% macro gate_of(meta) %}
  {% set gate = meta.get('duckopt', {}).get('gate', meta.get('gate')) %}
  {% if gate is none %}
    {{ return(none) }}
  {% endif %}
  {% set bounds = ['floor', 'ceiling', 'max_drop'] %}
  {% set keys = ['data', 'metric', 'sample_weight'] + bounds %}
  {% if gate is not mapping or gate.get('data') is not string or gate.get('metric') is not string %}
    {% do exceptions.raise_compiler_error(
      "The gate needs `data`, the name of a model, and `metric`, such as auc."
    ) %}
  {% endif %}
  {% for key, value in gate.items() %}
    {% if key not in keys %}
      {% do exceptions.raise_compiler_error(
        "Unknown key '" ~ key ~ "' in the gate. Choose from: " ~ keys | join(', ') ~ '.'
      ) %}
    {% elif key in bounds and (value is not number or value is boolean) %}
      {% do exceptions.raise_compiler_error("The gate's " ~ key ~ ' must be a number.') %}
    {% endif %}
  {% endfor %}
  {% if not bounds | select('in', gate) | list %}
    {% do exceptions.raise_compiler_error('The gate needs a floor, a ceiling or a max_drop.') %}
  {% endif %}
  {{ return(dict(gate, direction=duckopt.direction_of(gate) if 'max_drop' in gate else none)) }}
{% endmacro %}

{# 1 if a higher metric is better, and -1 if a lower one is. #}
{% macro direction_of(gate) %}
  {% set words = modules.re.split('[^a-z0-9]', gate['metric']) %}
  {% set scores = ['accuracy', 'auc', 'f1', 'harrell', 'ks', 'precision', 'r2', 'recall'] %}
  {% set losses = ['brier', 'cost', 'deviance', 'loss', 'mae', 'rmse'] %}
  {% for is_score, is_loss in [
    (words | select('in', scores) | list != [], words | select('in', losses) | list != []),
    ('floor' in gate, 'ceiling' in gate),
  ] if is_score != is_loss %}
    {{ return(1 if is_score else -1) }}
  {% endfor %}
  {% do exceptions.raise_compiler_error(
    'With max_drop on ' ~ gate['metric'] ~ ', the gate also needs a floor if higher is better, '
    ~ 'or else a ceiling.'
  ) %}
{% endmacro %}

{# dbt finds dependencies only in a model's SQL, so a name in meta does not make one. #}
{% macro gate_data(name) %}
  {% set node = graph.nodes.values() | selectattr('name', 'eq', name)
    | selectattr('resource_type', 'in', ['model', 'seed', 'snapshot']) | first %}
  {% if node is undefined or node.config.materialized == 'ephemeral' %}
    {% do exceptions.raise_compiler_error(
      "The gate's data '" ~ name ~ "' must be a seed, a snapshot or a model that is not ephemeral."
    ) %}
  {% endif %}
  {% if node.unique_id in model.depends_on.nodes %}
    {{ return(ref(name)) }}
  {% endif %}

  {% set ancestors = model.depends_on.nodes | list %}
  {% for id in ancestors %}
    {% set parents = graph.nodes.get(id, {}).get('depends_on', {}).get('nodes', []) %}
    {% do ancestors.extend(parents | reject('in', ancestors) | list) %}
  {% endfor %}
  {% set relation = adapter.get_relation(node.database, node.schema, node.alias) %}
  {% set advice = "Add the line `-- depends_on: {{ ref('" ~ name ~ "') }}` to " ~ model.name ~ '.' %}
  {% if relation is none %}
    {% do exceptions.raise_compiler_error("The gate's data '" ~ name ~ "' is not built yet. " ~ advice) %}
  {% elif node.unique_id not in ancestors %}
    {% do exceptions.warn("The gate's data '" ~ name ~ "' may be from an earlier run. " ~ advice) %}
  {% endif %}
  {{ return(relation) }}
{% endmacro %}

{# By group, as text such as ' for plan = basic': the gate's metric, or none if it is undefined. #}
{% macro gate_values(fit, data, gate) %}
  {% set options = {'sample_weight': gate['sample_weight']} if 'sample_weight' in gate else {} %}
  {% set query = 'select to_json(__duckopt_row)::varchar from '
    ~ duckopt.evaluate(fit, data, **options) ~ ' as __duckopt_row' %}
  {% set values, metrics = {}, [] %}
  {% for text in run_query(query).columns[0].values() %}
    {% set row, keys = fromjson(text), [] %}
    {% set metric, value = row.pop('metric'), row.pop('value') %}
    {% for name, key in row | dictsort %}
      {% do keys.append(name ~ ' = ' ~ ('NULL' if key is none else key)) %}
    {% endfor %}
    {% do metrics.append(metric) %}
    {% if metric == gate['metric'] %}
      {% do values.update({(' for ' ~ keys | join(', ') if keys else ''): value}) %}
    {% endif %}
  {% endfor %}
  {% if not values %}
    {% do exceptions.raise_compiler_error(
      "On the gate's data, " ~ fit.identifier ~ " has no metric '" ~ gate['metric'] ~ "', only: "
      ~ metrics | unique | join(', ') ~ '.'
    ) %}
  {% endif %}
  {{ return(values) }}
{% endmacro %}

{# Why a candidate fails the gate, or none. Every group that has rows must pass. #}
{% macro rejection(candidate, current, data, gate) %}
  {% set new, faults = duckopt.gate_values(candidate, data, gate), {} %}
  {% for group, value in new.items() %}
    {% if value is none %}
      {% do faults.update({group: 'undefined'}) %}
    {% elif value < gate.get('floor', value) %}
      {% do faults.update({group: 'below the floor of ' ~ gate['floor']}) %}
    {% elif value > gate.get('ceiling', value) %}
      {% do faults.update({group: 'above the ceiling of ' ~ gate['ceiling']}) %}
    {% endif %}
  {% endfor %}

  {% set is_compared = current is not none and (faults or 'max_drop' in gate) %}
  {% set old = duckopt.gate_values(current, data, gate) if is_compared else {} %}
  {% for group, value in old.items() if 'max_drop' in gate and value is not none %}
    {% if group not in new %}
      {% do faults.update({group: 'missing, so max_drop cannot be checked'}) %}
    {% elif group not in faults and gate['direction'] * (value - new[group]) > gate['max_drop'] + 1e-12 %}
      {% do faults.update({group: 'worse by more than the max_drop of ' ~ gate['max_drop']}) %}
    {% endif %}
  {% endfor %}

  {% set sentences = [] %}
  {% for group, fault in faults.items() %}
    {% do sentences.append(
      'Its ' ~ gate['metric'] ~ group ~ ' is '
      ~ ('%.6g, ' | format(new[group]) if new.get(group) is not none else '') ~ fault
      ~ ("; the current model's is %.6g." | format(old[group]) if old.get(group) is not none else '.')
    ) %}
  {% endfor %}
  {{ return(sentences | join(' ') or none) }}
{% endmacro %}
