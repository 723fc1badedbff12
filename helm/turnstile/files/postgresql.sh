# Starts the bundled PostgreSQL, with its arguments. Kubernetes rewrites two dollar signs in a row, so use none.
set -eu

# Made under another name, so that a start that is cut short leaves no half of a database.
if [ ! -d "$PGDATA" ]; then
  rm -rf "$PGDATA.new"
  initdb --pgdata="$PGDATA.new" --username=postgres --encoding=UTF8 --no-locale --auth=reject --no-instructions
  printf '%s\n' 'local all all trust' 'host turnstile turnstile all scram-sha-256' >"$PGDATA.new/pg_hba.conf"
  printf '%s\n' 'CREATE USER turnstile' 'CREATE DATABASE turnstile OWNER turnstile' |
    postgres --single -D "$PGDATA.new" -c exit_on_error=on postgres >/dev/null
  mv "$PGDATA.new" "$PGDATA"
fi
chmod 700 "$PGDATA" # The kubelet may open a volume to the group, which PostgreSQL refuses.

# Set at every start, so that the Secret can change. In hex, any password is safe to put in SQL.
hex=$(printf %s "$TURNSTILE_PASSWORD" | od -An -v -tx1 | tr -d ' \n')
postgres --single -c exit_on_error=on -c log_min_error_statement=panic -c log_error_verbosity=terse postgres >/dev/null <<SQL
DO 'BEGIN EXECUTE format(''ALTER USER turnstile PASSWORD %L'', convert_from(decode(''$hex'', ''hex''), ''UTF8'')); END'
SQL

exec postgres -k "$PGHOST" "$@"
