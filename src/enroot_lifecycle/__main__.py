import sys

# Steps wait for these two, so they do not load the command line.
if sys.argv[1:3] == ["importer", "--"]:
    from enroot_lifecycle.job import pyxis_importer

    pyxis_importer.main(*sys.argv[3:7])
elif sys.argv[1:3] == ["pack", "--"]:
    from enroot_lifecycle.job import save

    save.main(*sys.argv[3:])
else:
    from enroot_lifecycle.cli.main import main

    main()
