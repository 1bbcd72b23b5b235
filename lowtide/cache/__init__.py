"""The cache on disk, which spares a new process the tracing, planning and code generation of an earlier one."""
