#!/bin/sh
# Unpacks Intel's offline compiler into a folder, as FOLDER/ocloc. Needs apt, and no root.
# Only Debian unstable has one that knows Battlemage, so its own C library comes along.
set -eu
folder=${1:?usage: fetch_ocloc.sh FOLDER}
keyring=/usr/share/keyrings/debian-archive-keyring.gpg
[ -f $keyring ] || { echo "fetch_ocloc.sh: install debian-archive-keyring, or set OCLOC" >&2; exit 1; }

mkdir -p "$folder/apt/lists/partial"
cd "$folder/apt"
echo "deb [signed-by=$keyring] http://deb.debian.org/debian sid main" >sources.list
: >status
sid() {
    apt-get -qq -o Dir::Etc::SourceList="$PWD/sources.list" -o Dir::Etc::SourceParts=- \
        -o Dir::State::Lists="$PWD/lists" -o Dir::State::Status="$PWD/status" \
        -o Dir::Cache="$PWD" -o APT::Sandbox::User=root "$@"
}
sid update
sid download intel-ocloc libigc2 libigdfcl2 libc6 libstdc++6 libgcc-s1 zlib1g
for package in ./*.deb; do dpkg -x "$package" ..; done
cd ..
rm -r apt

cat >ocloc <<'END'
#!/bin/sh
here=$(dirname "$0")
libraries=$here/usr/lib/x86_64-linux-gnu
exec "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" "$here"/usr/bin/ocloc-* "$@"
END
chmod +x ocloc
