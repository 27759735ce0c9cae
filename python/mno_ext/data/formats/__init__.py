"""One reader or writer for each file format. `source.Source` opens a file with the right one."""
