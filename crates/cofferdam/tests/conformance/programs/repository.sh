#!/bin/sh
# Makes ../repository, a flat apt repository that holds the package "hello".
mkdir -p ../package/DEBIAN ../package/usr/bin ../repository
printf 'Package: hello\nVersion: 1\nArchitecture: all\nMaintainer: <test@example.com>\nDescription: test\n' \
  >../package/DEBIAN/control
printf '#!/bin/sh\necho installed\n' >../package/usr/bin/hello
chmod +x ../package/usr/bin/hello
cd ../repository || exit
dpkg-deb --root-owner-group -Zgzip --build ../package hello.deb
dpkg-scanpackages . >Packages
