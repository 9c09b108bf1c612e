#!/bin/sh
# Imports the image "configured", as `docker save` would write it, with a user, a variable and a directory.
mkdir -p ../saved/tree/bin ../saved/tree/etc ../saved/tree/srv/app
cd ../saved || exit
cp /bin/busybox tree/bin/
for applet in sh id touch; do ln -s busybox tree/bin/$applet; done
echo 'app:x:1234:4321::/srv:/bin/sh' >tree/etc/passwd
tar -cf layer.tar -C tree .
layer=$(sha256sum layer.tar | cut -d' ' -f1)
echo '{"os": "linux", "architecture": "amd64", "rootfs": {"type": "layers", "diff_ids": ["sha256:'"$layer"'"]},
  "config": {"User": "app", "Env": ["GREETING=hello", "PATH=/bin"], "WorkingDir": "/srv/app"}}' >config.json
echo '[{"Config": "config.json", "Layers": ["layer.tar"]}]' >manifest.json
tar -cf ../saved.tar manifest.json config.json layer.tar
../cofferdam image import configured ../saved.tar
