"""What a file inherits from the directory that it is created in, but not when renamed there."""

import os
import stat

from msgspec import Struct

from xfer.fs import linux


class InheritedPermissions(Struct, frozen=True):
    """The group, default ACL and project id that a directory gives new files, and its mount."""

    group: int | None  # None unless the directory is setgid.
    acl: bytes
    mount: tuple[int, int]  # The device, and the id that tells bind mounts apart.
    project: int

    @classmethod
    def of(cls, directory: int) -> "InheritedPermissions":
        status = os.fstat(directory)
        return cls(
            group=status.st_gid if status.st_mode & stat.S_ISGID else None,
            acl=linux.default_acl(directory),
            mount=(status.st_dev, linux.mount_id(directory)),
            project=linux.inherited_project(directory),
        )

    def allows_rename_from(self, other: "InheritedPermissions") -> bool:
        """Whether a file can be renamed from `other`. A rename cannot cross mounts or projects."""
        return (self.mount, self.project) == (other.mount, other.project)
