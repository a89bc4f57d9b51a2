# deploy/packages/build stages the files, and defines staged, our_version and our_revision.

# The same package from any distribution's rpmbuild: no stripping or byte-compiling, and digests that FIPS allows.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global source_date_epoch_from_changelog 0
%global _binary_filedigest_algorithm 8
%global _binary_payload w6.xzdio

Name: enroot-lifecycle
Version: %{our_version}
Release: %{our_revision}
Summary: Owns the life of enroot and Pyxis containers on a Slurm cluster
License: Apache-2.0 AND BSD-3-Clause AND MIT AND LGPL-2.1-or-later
AutoReqProv: no
# RHEL 9 has the last two beside its Python 3.9.
%global interpreter (python(abi) >= 3.10 or python3.11 or python3.12)
Requires: %{interpreter}
Requires(post,preun): %{interpreter}
Recommends: isa-l-tools

%description
Unpacks an image once on each node, gives every container an overlay on that
copy, and removes containers when no job needs them. Nothing runs until
"enroot-lifecycle install" has put the hooks in place.

%install
cp -a "%{staged}/." "%{buildroot}"

%post
/usr/lib/enroot-lifecycle/setup configure

%preun
# The argument is 0 unless this is an upgrade. A failure here keeps the package on the node.
[ "$1" != 0 ] || /usr/lib/enroot-lifecycle/setup remove

%transfiletriggerpostun -- /usr/bin/python3
# An interpreter has been removed or upgraded.
[ ! -e /usr/lib/enroot-lifecycle/setup ] || /usr/lib/enroot-lifecycle/setup refresh

%files
%defattr(-,root,root,-)
/usr/bin/enroot-lifecycle
/usr/lib/enroot-lifecycle
/usr/share/bash-completion/completions/enroot-lifecycle
/usr/share/fish/vendor_completions.d/enroot-lifecycle.fish
/usr/share/zsh/site-functions/_enroot-lifecycle
%doc /usr/share/doc/enroot-lifecycle
%doc /usr/share/man/man8/enroot-lifecycle.8.gz
