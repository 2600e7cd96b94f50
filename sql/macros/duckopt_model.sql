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

  {% if not should_full_refresh() and duckopt.was_trained_on(existing, fingerprint) %}
    {% do store_raw_result('main', message='REUSED', code='REUSED', rows_affected=0) %}
  {% else %}
    {% do duckopt.retrain(target_relation, existing, versions, options, fingerprint) %}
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

{# Of the options, and of the columns and rows in any order of rows. #}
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

{% macro was_trained_on(relation, fingerprint) %}
  {% if not duckopt.is_model(relation) %}
    {{ return(false) }}
  {% endif %}
  {% set query = "select count(*) from " ~ relation ~ " where fingerprint = '" ~ fingerprint ~ "'" %}
  {{ return(run_query(query).rows[0][0] > 0) }}
{% endmacro %}

{% macro is_model(relation) %}
  {{ return('fingerprint' in duckopt.columns_of(relation) | map('first')) }}
{% endmacro %}

{% macro columns_of(relation) %}
  {% set columns = [] %}
  {% for row in ([] if relation is none else run_query('describe ' ~ relation).rows) %}
    {% do columns.append((row[0], row[1])) %}
  {% endfor %}
  {{ return(columns) }}
{% endmacro %}

{% macro retrain(target_relation, existing, versions, options, fingerprint) %}
  {% set history = duckopt.columns_of(load_cached_relation(versions)) %}
  {% set arguments = dict({'metrics': true}, **options) %}
  {% if arguments.get('warm_start') is boolean and arguments.pop('warm_start') %}
    {% if duckopt.is_model(existing) and not should_full_refresh() %}
      {% do arguments.update(warm_start=existing.render()) %}
    {% endif %}
  {% endif %}
  {% if existing is not none and not existing.is_table %}
    {% do adapter.drop_relation(existing) %}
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

  {% call statement('keep') %}
    {% if history == duckopt.columns_of(target_relation) %}
      insert into {{ versions }} from {{ target_relation }}
    {% else %}
      {# A change of group_by changes the columns. #}
      create or replace table {{ versions }} as
      from {{ target_relation }} {{ 'union all by name from ' ~ versions if history }}
    {% endif %}
  {% endcall %}
{% endmacro %}
