{#
  The model's query is the training data. The relation holds the current fit, and
  <name>__versions every fit so far. Both change in one transaction, after training has succeeded.
#}
{% materialization duckopt_model, adapter='duckdb' %}
  {% set target_relation = this.incorporate(type='table') %}
  {% set versions = target_relation.incorporate(path={'identifier': this.identifier ~ '__versions'}) %}
  {% set existing = load_cached_relation(this) %}
  {% set options = duckopt.training_options(config.get('meta') or {}) %}

  {{ run_hooks(pre_hooks, inside_transaction=False) }}
  {{ run_hooks(pre_hooks, inside_transaction=True) }}

  {% call statement('rows') %}
    create or replace temp table __duckopt_training as (
      {{ compiled_code }}
    )
  {% endcall %}
  {% set fingerprint = duckopt.fingerprint('__duckopt_training', options) %}
  {% set is_model = 'fingerprint' in duckopt.columns_of(existing) | map('first') %}
  {% set current = existing if is_model and not should_full_refresh() else none %}
  {% set is_same = "select 1 from " ~ current ~ " where fingerprint = '" ~ fingerprint ~ "'" %}

  {% if current is not none and run_query(is_same).rows %}
    {# Tables that an earlier release stored lack this column. #}
    {% for relation in (current, load_cached_relation(versions)) if relation is not none %}
      {% if 'lower_bound' not in duckopt.columns_of(relation) | map('first') %}
        {% do run_query('alter table ' ~ relation ~ ' add column lower_bound double') %}
      {% endif %}
    {% endfor %}
    {% do store_raw_result('main', message='REUSED', code='REUSED', rows_affected=0) %}
  {% else %}
    {% if existing is not none and not existing.is_table %}
      {% do adapter.drop_relation(existing) %}
    {% endif %}
    {% do duckopt.retrain(target_relation, current, versions, options, fingerprint) %}
    {% do store_raw_result('main', message='TRAINED', code='TRAINED', rows_affected=1) %}
  {% endif %}
  {% do run_query('drop table __duckopt_training') %}

  {{ run_hooks(post_hooks, inside_transaction=True) }}
  {% do apply_grants(target_relation, config.get('grants'), should_revoke(existing, true)) %}
  {% do persist_docs(target_relation, model) %}
  {% do adapter.commit() %}
  {{ run_hooks(post_hooks, inside_transaction=False) }}

  {{ return({'relations': [target_relation, versions]}) }}
{% endmaterialization %}

{# A hash of the options, columns and rows that does not depend on the order of the rows. #}
{% macro fingerprint(table, options) %}
  {% set query %}
    select md5(concat_ws(' ',
      {{ duckopt.text(duckopt.named_arguments(options)) }},
      count(*), sum(hash(hash(__duckopt_row))), typeof(any_value(__duckopt_row))
    ))
    from {{ table }} as __duckopt_row
  {% endset %}
  {{ return(run_query(query).rows[0][0]) }}
{% endmacro %}

{# A relation's column names and types. It has none if it does not exist. #}
{% macro columns_of(relation) %}
  {% set rows = run_query('describe ' ~ relation).rows if relation is not none else [] %}
  {{ return(zip(rows | map('first'), rows | map(attribute=1)) | list) }}
{% endmacro %}

{% macro retrain(target_relation, current, versions, options, fingerprint) %}
  {% set history = duckopt.columns_of(load_cached_relation(versions)) %}
  {% set arguments = dict({'metrics': true}, **options) %}
  {% if arguments.get('warm_start') is boolean and arguments.pop('warm_start') and current %}
    {% do arguments.update(warm_start=current.render()) %}
  {% endif %}

  {% call statement('train') %}
    create or replace table {{ target_relation }} as
    select
      *,
      {{ '(select coalesce(max(version), 0) + 1 from ' ~ versions ~ ')' if history else 1 }} as version,
      current_timestamp as trained_at,
      '{{ fingerprint }}' as fingerprint
    from duckopt_train('__duckopt_training'{{ duckopt.named_arguments(arguments) }})
  {% endcall %}

  {% call statement('check') %}
    select error('Training returned no model.') from {{ target_relation }} having count(model) = 0
  {% endcall %}

  {% call statement('versions') %}
    {% if history == duckopt.columns_of(target_relation) %}
      insert into {{ versions }} from {{ target_relation }}
    {% else %}
      {# The columns change with group_by, and between releases. #}
      create or replace table {{ versions }} as
      from {{ target_relation }} {{ 'union all by name from ' ~ versions if history }}
    {% endif %}
  {% endcall %}
{% endmacro %}
