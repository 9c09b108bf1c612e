#!/bin/sh
# Imports the image "configured", as `docker save` would write it, with a user, a variable, a directory and an entry point.
mkdir -p ../saved/tree/bin ../saved/tree/etc ../saved/tree/srv/app
cd ../saved || exit
cp /bin/busybox tree/bin/
for applet in sh id touch; do ln -s busybox tree/bin/$applet; done
echo 'app:x:1234:4321::/srv:/bin/sh' >tree/etc/passwd
# shellcheck disable=SC2016 # The entry point expands these.
printf '#!/bin/sh\necho entered as $(id -un) in $PWD with "$@"\n' >tree/bin/enter
chmod +x tree/bin/enter
tar -cf layer.tar --owner 0 --group 0 -C tree bin etc
tar -rf layer.tar --owner 1234 --group 4321 -C tree srv
layer=$(sha256sum layer.tar | cut -d' ' -f1)
echo '{"os": "linux", "architecture": "amd64", "rootfs": {"type": "layers", "diff_ids": ["sha256:'"$layer"'"]},
  "config": {"User": "app", "Env": ["GREETING=hello", "PATH=/bin"], "WorkingDir": "/srv/app",
    "Entrypoint": ["enter"], "Cmd": ["default"]}}' >config.json
echo '[{"Config": "config.json", "Layers": ["layer.tar"]}]' >manifest.json
tar -cf ../saved.tar manifest.json config.json layer.tar
../cofferdam image import configured ../saved.tar
