# Starts the bundled PostgreSQL, and passes it this script's arguments.
# Never write two dollar signs in a row here, because Kubernetes replaces them with one.
set -eu

# The data directory is built under another name, so that an interrupted start leaves no incomplete database.
if [ ! -d "$PGDATA" ]; then
  rm -rf "$PGDATA.new"
  initdb --pgdata="$PGDATA.new" --username=postgres --encoding=UTF8 --no-locale --auth=reject --no-instructions
  printf '%s\n' 'local all all trust' 'host turnstile turnstile all scram-sha-256' >"$PGDATA.new/pg_hba.conf"
  printf '%s\n' 'CREATE USER turnstile' 'CREATE DATABASE turnstile OWNER turnstile' |
    postgres --single -D "$PGDATA.new" -c exit_on_error=on postgres >/dev/null
  mv "$PGDATA.new" "$PGDATA"
fi
chmod 700 "$PGDATA" # The kubelet may make a volume group-writable, which PostgreSQL refuses.

# The password is set at every start, so that the Secret can change. It is hex-encoded to be safe inside SQL.
hex=$(printf %s "$TURNSTILE_PASSWORD" | od -An -v -tx1 | tr -d ' \n')
postgres --single -c exit_on_error=on -c log_min_error_statement=panic -c log_error_verbosity=terse postgres >/dev/null <<SQL
DO 'BEGIN EXECUTE format(''ALTER USER turnstile PASSWORD %L'', convert_from(decode(''$hex'', ''hex''), ''UTF8'')); END'
SQL

exec postgres -k "$PGHOST" "$@"
