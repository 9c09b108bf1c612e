#!/bin/sh
# OpenSSH on the address $0, as two hosts on the ports 22 and 2222, and an agent with a key that both accept.
# It runs as root in the directory for their files, in mount and pid namespaces of its own, until standard input closes.
set -e
mount -t tmpfs none /run
mkdir /run/sshd
printf 'root:*:0:0::/:/bin/sh\nsshd:*:100:65534::/:/bin/false\n' >passwd
mount --bind passwd /etc/passwd
ssh-keygen -q -t ed25519 -N '' -f client
git init -q --bare repository
for port in 22 2222; do
  ssh-keygen -q -t "$([ $port = 22 ] && echo ed25519 || echo ecdsa)" -N '' -f $port
  "$COFFERDAM_TEST_FIXTURES/servers/usr/sbin/sshd" -f /dev/null -h "$PWD/$port" -o "ListenAddress=$0:$port" \
    -o "AuthorizedKeysFile=$PWD/client.pub" -o StrictModes=no -o "ForceCommand=git receive-pack $PWD/repository"
done
ssh-agent -a "$PWD/agent" >/dev/null
SSH_AUTH_SOCK=agent ssh-add -q client
printf 'a.test %s\n[b.test]:2222 %s\n' "$(cat 22.pub)" "$(cat 2222.pub)" >known_hosts
echo ready
cat
