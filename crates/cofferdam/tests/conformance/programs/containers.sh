#!/bin/sh
# Runs a container with each engine. In it, a.test must answer, and neither b.test nor $ADDRESS may.
mkdir -p /tmp/image/bin
cp /bin/busybox /tmp/image/bin/
for applet in sh wget; do ln -s busybox /tmp/image/bin/$applet; done
tar -cf /tmp/image.tar -C /tmp/image .
get="wget -qO- a.test && ! wget -qO- b.test && ! wget -qO- $ADDRESS"

echo "bwrap $(bwrap --unshare-all --as-pid-1 --ro-bind / / sh -c 'echo $$')"

dockerd >/tmp/log 2>&1 &
until docker info >/dev/null 2>&1; do
  kill -0 $! || { cat /tmp/log >&2 && exit 1; }
  sleep 0.5
done
docker import /tmp/image.tar small >/dev/null
docker run --volume "$PWD:/work" small sh -c "($get) >/work/from-docker"
echo "docker $(cat from-docker)"

podman import --quiet /tmp/image.tar small >/dev/null
answer=$(podman run small sh -c "$get")
echo "podman $answer"
