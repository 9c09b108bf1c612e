#!/bin/sh
# OpenSSH, with a repository, and PostgreSQL on the address $0, until standard input closes.
# It runs as root in the directory for their files, in mount and pid namespaces of its own.
set -e
mount -t tmpfs none /run
mkdir /run/sshd /run/servers
mount --bind "$COFFERDAM_TEST_FIXTURES/servers" /run/servers
printf 'root:*:0:0::/:/bin/sh\nsshd:*:100:65534::/:/bin/false\nnobody:*:65534:65534::/:/bin/false\n' >passwd
mount --bind passwd /etc/passwd
for key in host client; do ssh-keygen -q -t ed25519 -N '' -f $key; done
chmod 644 client
git init -q repository
git -C repository -c user.name=Test -c user.email=test@example.com commit -q --allow-empty -m over-ssh
/run/servers/usr/sbin/sshd -f /dev/null -h "$PWD/host" -o "ListenAddress=$0" -o "AuthorizedKeysFile=$PWD/client.pub" \
  -o StrictModes=no -o "ForceCommand=git upload-pack $PWD/repository"

install -d -o nobody data
postgres() { setpriv --reuid nobody --regid nogroup --clear-groups /run/servers/usr/lib/postgresql/15/bin/"$1" -D data "$2" "$3" "$4"; }
postgres initdb --no-sync --username=test --auth=trust >/dev/null
echo 'host all all 127.0.0.0/8 trust' >data/pg_hba.conf
postgres pg_ctl --log=data/log "--options=-h $0 -k ''" start >/dev/null
echo ready
cat
