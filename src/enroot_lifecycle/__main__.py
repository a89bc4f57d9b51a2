import sys

# Every step on a registry image waits for the importer, so it does not load the command line.
if sys.argv[1:3] == ["importer", "--"]:
    from enroot_lifecycle.job import pyxis_importer

    pyxis_importer.main(*sys.argv[3:5])
else:
    from enroot_lifecycle.cli.main import main

    main()
