"""What is kept of named sandboxes, besides their files: records in SQLite, and logs."""

from fumehood.store.database import Store, StoreBusy, default_folder, find_record, list_records
from fumehood.store.records import LogEntry, Record, RecordStore, check_name, read_log

__all__ = [
    "LogEntry",
    "Record",
    "RecordStore",
    "Store",
    "StoreBusy",
    "check_name",
    "default_folder",
    "find_record",
    "list_records",
    "read_log",
]
