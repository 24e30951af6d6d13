# shellcheck shell=bash
# Sourced by every script: finds the checkout, and can install what is missing and build.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
# shellcheck source=scripts/lib/install.sh
source "$root/scripts/lib/install.sh"
# shellcheck source=scripts/lib/toolchain.sh
source "$root/scripts/lib/toolchain.sh"

# Debian's package redis-server would start one. This supplies its command, unless there is another.
PATH+=:$root/scripts/lib/bin

# The commits that were released, oldest first.
# shellcheck disable=SC2034  # For the scripts that compare with them.
releases=(71c3eed b2309f6)
