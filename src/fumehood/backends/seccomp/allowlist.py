"""Which system calls a sandbox may make, and why. Whatever is not allowed here fails.

After any change, raise `VERSION` and run `scripts/compile-seccomp`.
"""

VERSION = 4

# Each table maps a reason to the calls that it covers. Some exist on x86-64 only.
ALLOWED = {
    "Reading and writing descriptors that are already open": """
        read write readv writev pread64 pwrite64 preadv pwritev preadv2 pwritev2 lseek
        close close_range dup dup2 dup3 fcntl flock pipe pipe2
    """,
    "Copying between descriptors; Go fails if splice is refused": """
        sendfile copy_file_range splice tee
    """,
    "Files and folders, which the mounts confine; mknod makes named pipes": """
        open openat openat2 creat mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2
        link linkat symlink symlinkat readlink readlinkat mknod mknodat
        getdents getdents64 getcwd chdir fchdir truncate ftruncate fallocate
    """,
    "File metadata, which cp, tar and git preserve": """
        stat fstat lstat newfstatat statx statfs fstatfs access faccessat faccessat2
        umask chmod fchmod fchmodat fchmodat2 chown fchown lchown fchownat
        utime utimes futimesat utimensat
        getxattr lgetxattr fgetxattr listxattr llistxattr flistxattr
        setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr
    """,
    "Durability and read-ahead, for databases": """
        fsync fdatasync sync syncfs sync_file_range msync fadvise64 readahead
    """,
    "Watching files, for development servers and test runners": """
        inotify_init inotify_init1 inotify_add_watch inotify_rm_watch
    """,
    "A process's own memory; V8 guards its compiled code with protection keys": """
        brk mmap munmap mremap mprotect madvise mincore membarrier memfd_create
        mlock mlock2 munlock mlockall munlockall pkey_alloc pkey_free pkey_mprotect
        map_shadow_stack
    """,
    "Starting, waiting for and grouping processes, inside the PID namespace": """
        fork vfork execve execveat exit exit_group wait4 waitid pidfd_open
        getpid getppid gettid getpgid getpgrp setpgid getsid setsid
    """,
    "Threads and their locks": """
        arch_prctl set_tid_address set_robust_list rseq futex futex_waitv
    """,
    "Signals, inside the PID namespace": """
        kill tkill tgkill pidfd_send_signal rt_sigqueueinfo rt_tgsigqueueinfo
        rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigsuspend rt_sigtimedwait
        sigaltstack signalfd signalfd4 pause restart_syscall
    """,
    "Event loops": """
        select pselect6 poll ppoll eventfd eventfd2
        epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait epoll_pwait2
    """,
    "Reading clocks, sleeping and timers": """
        time gettimeofday clock_gettime clock_getres nanosleep clock_nanosleep times
        alarm getitimer setitimer timerfd_create timerfd_settime timerfd_gettime
        timer_create timer_settime timer_gettime timer_getoverrun timer_delete
    """,
    "Using a socket; the rule on `socket` decides which kinds can exist": """
        bind listen accept accept4 connect shutdown getsockname getpeername getsockopt setsockopt
        sendto recvfrom sendmsg recvmsg sendmmsg recvmmsg
    """,
    "System V shared memory and semaphores, inside the IPC namespace; PostgreSQL needs them": """
        shmget shmat shmdt shmctl semget semop semtimedop semctl
    """,
    "Scheduling and limits, which the cgroup bounds": """
        sched_yield sched_getaffinity sched_setaffinity sched_getparam sched_setparam
        sched_getscheduler sched_setscheduler sched_getattr sched_setattr
        sched_get_priority_max sched_get_priority_min sched_rr_get_interval
        getpriority setpriority ioprio_get ioprio_set getrlimit setrlimit getrusage
    """,
    "Facts about the machine, and random numbers": """
        uname sysinfo getcpu getrandom
    """,
    "Identity: runc and the guest drop privileges, and none can be gained without capabilities": """
        getuid geteuid getresuid getgid getegid getresgid getgroups capget capset
        setuid setreuid setresuid setfsuid setgid setregid setresgid setfsgid setgroups
    """,
    "A process's own settings, and confining itself further": """
        prctl seccomp landlock_create_ruleset landlock_add_rule landlock_restrict_self
    """,
}

# These fail with EPERM. Naming them only chooses the error: leaving one out would not allow it.
REFUSED = {
    "Looking into or steering another process, such as the guest": """
        ptrace process_vm_readv process_vm_writev process_madvise process_mrelease
        pidfd_getfd kcmp get_robust_list
    """,
    "A new user namespace grants capabilities, and with them much more of the kernel": """
        unshare setns
    """,
    "Changing the view of the file system, or reaching files around it": """
        mount umount2 pivot_root chroot open_tree open_tree_attr move_mount mount_setattr
        fsopen fsconfig fsmount fspick statmount listmount
        name_to_handle_at open_by_handle_at fanotify_init fanotify_mark
    """,
    "Keyrings are not confined by namespaces": """
        add_key request_key keyctl
    """,
    "Large interfaces with a record of kernel exploits; io_uring also goes around this filter": """
        io_uring_setup io_uring_enter io_uring_register bpf userfaultfd perf_event_open
    """,
    "Seldom needed, and useful for shaping or pinning kernel memory in an exploit": """
        vmsplice modify_ldt remap_file_pages memfd_secret msgget msgsnd msgrcv msgctl
        mq_open mq_unlink mq_timedsend mq_timedreceive mq_notify mq_getsetattr
        io_setup io_destroy io_submit io_cancel io_getevents io_pgetevents
    """,
    "Placing memory on NUMA nodes; numerical libraries try it and carry on": """
        mbind get_mempolicy set_mempolicy set_mempolicy_home_node migrate_pages move_pages
    """,
    "Administering the machine": """
        reboot kexec_load kexec_file_load init_module finit_module delete_module
        swapon swapoff acct quotactl quotactl_fd syslog vhangup iopl ioperm
        sethostname setdomainname settimeofday clock_settime clock_adjtime adjtimex
    """,
    "Obsolete, or never implemented": """
        uselib ustat sysfs _sysctl lookup_dcookie nfsservctl set_thread_area get_thread_area
        create_module get_kernel_syms query_module getpmsg putpmsg afs_syscall tuxcall security
        vserver epoll_ctl_old epoll_wait_old
    """,
}

# These fail with ENOSYS, like every call that is not named in this file. Programs take that for
# an older kernel, and fall back.
ABSENT = {
    "Its flags are in memory, where a filter cannot read them; libc then uses clone": """
        clone3
    """,
    "Too new for any program to depend on": """
        cachestat futex_wake futex_wait futex_requeue mseal
        lsm_get_self_attr lsm_set_self_attr lsm_list_modules
        setxattrat getxattrat listxattrat removexattrat file_getattr file_setattr
    """,
}

# The rest are allowed for some arguments, and give EPERM for others: see rules.py.

# clone: NEWNS, NEWCGROUP, NEWUTS, NEWIPC, NEWUSER, NEWPID and NEWNET, for the reason of unshare.
NAMESPACE_FLAGS = (1 << 17, 1 << 25, 1 << 26, 1 << 27, 1 << 28, 1 << 29, 1 << 30)

# socket: other families load seldom-used kernel code, and AF_VSOCK ignores network namespaces.
AF_UNIX, AF_INET, AF_INET6 = 1, 2, 10
SOCKET_FAMILIES = (AF_UNIX, AF_INET, AF_INET6)
# Within IP, another protocol or type does the same: SCTP, MPTCP, SMC, L2TP and DCCP. These are the
# type's default, ICMP, TCP, UDP and ICMPv6. A stream, datagram or raw type has neither of the bits.
IP_PROTOCOLS = (0, 1, 6, 17, 58)
RARE_TYPE_BITS = (4, 8)
# getaddrinfo and getifaddrs list the interfaces through route netlink.
AF_NETLINK, NETLINK_ROUTE = 16, 0
# This gives EPROTONOSUPPORT, as on a kernel with no audit. At another error, su fails.
NETLINK_AUDIT = 9

# ioctl: TIOCSTI and TIOCLINUX type into a terminal, for another process to read as its input.
REFUSED_IOCTLS = (0x5412, 0x541C)

# Where a guard on the host watches `disk`, nothing may take space faster than writing does, or
# keep a deleted file where the guard cannot see it, as a Landlock rule does. These then answer
# EOPNOTSUPP, as on a system that lacks them: fallocate, unless it punches a hole; Landlock; and
# the ioctls RESVSP, RESVSP64, ZERO_RANGE, ALLOCSP, ALLOCSP64 and FSSETXATTR (XFS's extent size).
PUNCH_HOLE = 3
RESERVING_IOCTLS = (0x40305828, 0x4030582A, 0x40305839, 0x4030580A, 0x40305824, 0x401C5820)
PAST_THE_DISK_GUARD = ("fallocate", "ioctl", "landlock_create_ruleset", "io_uring_setup", "mount")

# personality: plain Linux, and the query. Other values switch off address randomisation or make
# data executable.
PERSONALITIES = (0, 0xFFFFFFFF)
