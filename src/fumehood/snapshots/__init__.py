"""Keeps snapshots: copies of a sandbox's files, which share the data that they have in common."""

from fumehood.snapshots.database import Snapshot, snapshot_of
from fumehood.snapshots.store import SnapshotStore, collect_all

__all__ = ["Snapshot", "SnapshotStore", "collect_all", "snapshot_of"]
