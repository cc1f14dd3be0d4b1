# Process 1 of a sandbox. Nothing inside can kill it, and everything inside ends with it.
# It serves requests from the socket on stdin, each a line of sizes and then words of those sizes.
# Up to a delimiter, bash would read with a system call for every byte.
# The socket closes when the owner ends, however that happens.

(($$ == 1)) || exit 1 # anywhere else, `kill -1` would reach the user's processes
max_processes=$1 memory_kb=$2

# A here-string is the only pipe that bash makes without a fork. Each is emptied, then opened both ways.
open_pipes() {
    exec 15<<<'' 16<<<'' 17<<<'' 18<<<''
    read -u 15 && read -u 16 && read -u 17 && read -u 18
    exec 5<>/dev/fd/15 6<>/dev/fd/16 7<>/dev/fd/17 8<>/dev/fd/18 15<&- 16<&- 17<&- 18<&-
}
[[ -p /dev/stdin ]] <<<'' || { echo "bash $BASH_VERSION is too old"; exit 1; }

# job run|inspect DIRECTORY [ENV_ARGUMENT...] PROGRAM...
# Pipes 5 to 7 become stdin, stdout and stderr. The exit status goes to pipe 8.
# On an image, descriptors 20 and 21 show its changes and its layers. Only `inspect` passes them on.
job() {
    [[ $1 == inspect ]] || exec 20<&- 21<&-
    shift
    exec </dev/fd/5 3>/dev/fd/6 4>/dev/fd/7 >/dev/fd/8 5<&- 6<&- 7<&- 8<&-
    set +m
    (
        echo 1000 >/proc/self/oom_score_adj # a host that runs short ends these before the trainer
        cd -- "$1" || cd /
        shift
        ulimit -c 0 -u "$max_processes" -d "$memory_kb" || exit 126
        exec setpriv --bounding-set=-setpcap --inh-caps=-setpcap --ambient-caps=-setpcap \
            env --default-signal --ignore-environment "$@" >&3 2>&4 3>&- 4>&-
    )
    echo $?
}

trap '' HUP INT QUIT TERM # the kernel shields process 1 only from signals that have no handler
set -m                    # a process group for each job
echo ready
exec 2>/dev/null

while read -r -a sizes; do
    words=()
    for size in "${sizes[@]}"; do
        read -r -N "$size" word || exit
        words+=("$word")
    done
    case ${words[0]} in
    run | inspect) # The owner opens these pipes through /proc/1/fd, then sends `release`.
        open_pipes
        job "${words[@]}" &
        echo $!
        disown -a
        ;;
    release) exec 5<&- 6<&- 7<&- 8<&- ;;
    KILL | STOP | CONT) kill "-${words[0]}" -- "${words[@]:1}" ;;
    esac
done
