# Lets fumehood make user namespaces where AppArmor restricts them, as on Ubuntu 24.04.
#
# It attaches to a script that fumehood keeps for each account, and that no other account can run.
# Python itself gains nothing, and neither does a sandbox, whose seccomp filter refuses the calls.

abi <abi/4.0>,
include <tunables/global>

profile fumehood @{HOME}/.local/state/fumehood-userns flags=(unconfined) {
  userns,

  include if exists <local/fumehood>
}
