# The functions that the scripts in cases.toml use.

install_job_programs() {
    for name in crawl.py export.py job.sh make python report.py sync-issues.py tool; do
        ln -s "$(dirname "$HELPERS")/job.sh" "$name"
    done
}

# Polls a command until it succeeds. The test's timeout bounds the loop.
wait_until() {
    until "$@" > /dev/null 2>&1; do sleep 0.05; done
}

# Sends a GET and prints its status. `explain` reads the proxy and CA variables as other clients do.
fetch_url() {
    paceline explain --header 'Authorization: Bearer key' "$@"
}

# Prints "200 OK" only if a proxy has retried the request.
fetch_throttled_url() {
    fetch_url 'https://api.example.com/v1/items?throttle'
}

# Sends a JSON POST whose first attempt is throttled, and prints its URL and status.
post_throttled_url() {
    curl -sS -o /dev/null -w "$1 %{http_code}\n" -H 'Content-Type: application/json' -d "${2:-[]}" \
        "$1?throttle"
}

# Exhausts the search quota, and leaves one more request queued in the background.
queue_search_request() {
    fetch_url https://api.example.com/search
    fetch_url "https://api.example.com/search?page=2" &
    wait_until status_contains 'the quota is exhausted'
}

status_contains() {
    paceline status | grep -q "$1"
}

wait_for_server() {
    wait_until paceline status
}

start_server() {
    paceline serve "$@" &
    wait_for_server
}

# Starts a server that requires the token TOKEN, and does not give that token to the shell.
start_team_server() {
    (export PACELINE_TOKEN=TOKEN && start_server)
}

show_team_clients() {
    PACELINE_TOKEN=TOKEN paceline status --clients
}

# Points this shell at the server.
use_server() {
    variables=$(paceline env "$@")
    eval "$variables"
}

# Exports the unquoted NAME=value lines of the file $1.
export_env_file() {
    while read -r line; do
        case $line in '#'*) ;; *) export "$line" ;; esac
    done < "$1"
}

start_store() {
    redis-server --bind 127.0.0.1 --port "$STORE_PORT" --save '' "$@" > /dev/null &
    wait_until redis-cli -p "$STORE_PORT" ping
}

# Runs the commands of a GitHub Actions or GitLab CI example, with its PACELINE_* variables.
run_ci_example() {
    eval "$(sed -En 's/^ *(PACELINE_[A-Z_]+): /export \1=/p' example)"
    eval "$(sed -En '/run: \|/,$ { /run: \|/!p; d; }; s/^ *- (run: )?//p' example)"
}
