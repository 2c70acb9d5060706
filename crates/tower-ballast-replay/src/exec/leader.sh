# Leads an attempt's process group. It reads lines of process ids until the runner closes its input or dies.
# Then the last line's processes, their descendants and the group get SIGTERM, and after $1 seconds SIGKILL.
trap '' HUP INT TERM

# Adds a process and, where /proc shows them, its descendants to $tree, children first.
# Each gets $signal. Once stopped, it can neither start another nor go on to its next command.
collect() {
    case " $tree " in *" $1 "*) return ;; esac
    kill -s "$signal" "$1" || return
    tree="$1 $tree"
    for list in /proc/"$1"/task/*/children; do
        children=
        read -r children <"$list"
        for child in $children; do collect "$child"; done
    done
}

# Sets $state and $group. Without /proc, a process is taken to be running in this group.
inspect() {
    line=") R 0 $$"
    read -r line <"/proc/$1/stat"
    set -- ${line##*") "}
    state=$1 group=$3
}

roots= tree=
while read -r line; do roots=$line; done

# The runner may have died before it could name the command that it had started.
[ -n "$roots" ] || for folder in /proc/[0-9]*; do
    id=${folder#/proc/}
    [ "$id" != $$ ] && [ -r "$folder/stat" ] && inspect "$id" && [ "$group" = $$ ] && roots="$roots $id"
done

# All are listed before any is stopped. The kernel hangs up a group that has a stopped member as the
# runner dies, and a parent that is gone leads to no children.
signal=0
for id in $roots; do collect "$id"; done
roots="$roots $tree" tree= signal=STOP
for id in $roots; do collect "$id"; done

# Each gets it once, since many programs take a second SIGTERM as an order to stop at once.
kill -s TERM 0
for id in $tree; do
    inspect "$id"
    [ "$group" = $$ ] || kill -s TERM "$id"
done
for id in $tree; do kill -s CONT "$id"; done

command -p sleep "$1" &
timer=$!
while [ -n "$tree" ] && kill -0 "$timer"; do
    command -p sleep 0.05
    roots=$tree tree=
    for id in $roots; do
        inspect "$id"
        # An orphan stays a zombie where nothing reaps it, as in many containers.
        if [ "$state" != Z ] && kill -0 "$id"; then tree="$tree $id"; fi
    done
done

roots=$tree tree=
for id in $roots; do collect "$id"; done
for id in $tree; do kill -s KILL "$id"; done
kill -s KILL 0
