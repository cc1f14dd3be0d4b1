# One turn of a PersistentShell: restore the state, run $__shell_command, save the state.
# It never forks, so `kill` still works in a sandbox that has reached its process limit.

exec </dev/null 2>&1
export -n __shell_script __shell_command __shell_state
if [[ -w /dev/shm ]]; then __shell_state=/dev/shm/$__shell_state; else __shell_state=/tmp/$__shell_state; fi

# Sets __shell_names to the variables that are not bash's or ours.
__shell_list() {
    builtin local __shell_name IFS=' '
    builtin eval builtin set -- '"${!'{{A..Z},{a..z},_}'@}"'
    __shell_names=()
    for __shell_name; do
        case $__shell_name in
        __shell_* | _ | BASH | BASH_* | BASHOPTS | BASHPID | COMP_WORDBREAKS | DIRSTACK | EPOCH*) ;;
        EUID | FUNCNAME | GROUPS | HISTCMD | IFS | LINENO | PIPESTATUS | PPID | PWD | RANDOM) ;;
        SECONDS | SHELLOPTS | SHLVL | SRANDOM | UID) ;;
        *) __shell_names+=("$__shell_name") ;;
        esac
    done
}

__shell_save() {
    builtin set +eux
    [[ ${__shell_saved-} ]] && return
    __shell_saved=1
    __shell_list
    {
        builtin printf 'builtin cd -- %q\n' "$PWD"
        builtin echo '__shell_list; builtin unset -v "${__shell_names[@]}"'
        builtin declare -p "${__shell_names[@]}" IFS
        builtin umask -p
        builtin shopt -p
        builtin shopt -po allexport noclobber noglob pipefail
        builtin declare -f
        builtin alias -p
    } >|"$__shell_state"
}

shopt -s expand_aliases
source "$__shell_state" 2>/dev/null
trap '{ __shell_save; } 2>/dev/null' EXIT
builtin eval -- "$__shell_command"
{ __shell_status=$?; __shell_save; } 2>/dev/null # also here, since the command may have replaced the trap
builtin exit "$__shell_status"
