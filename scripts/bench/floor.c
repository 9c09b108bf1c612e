/* The kernel's part of a container's start, with none of Cofferdam's own work. It confines nothing usefully.
 *
 * Usage: floor STAGE MOUNTS LINKS. Each stage runs /bin/true, and adds a part to the one before:
 *   1  the namespaces, a new root, and /proc
 *   2  so many mounts and symbolic links
 *   3  a Landlock rule for each mount, and a seccomp filter
 *   4  a keeper, which is a second program, and a gate, which is a process with a filter of its own
 *
 * Usage: floor 0 COMMAND... runs the command under Landlock and a seccomp filter that refuse nothing that it needs.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/landlock.h>
#include <linux/seccomp.h>
#include <net/if.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define MUST(call) must(call, #call)

static int must(long result, const char *call) {
    if (result < 0) {
        perror(call);
        _exit(1);
    }
    return result;
}

static int await(pid_t child) {
    int status;
    MUST(waitpid(child, &status, 0));
    return status != 0;
}

static int run(char **words) {
    pid_t child = vfork();
    if (child == 0) MUST(execv(words[0], words));
    return await(MUST(child));
}

static void put(const char *path, const char *format, int id) {
    MUST(dprintf(MUST(open(path, O_WRONLY | O_CLOEXEC)), format, id, id));
}

/* The filter allows every call, and is about as long as a workload's. */
static void filter(void) {
    enum { LENGTH = 400 };
    struct sock_filter code[LENGTH] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0)};
    struct sock_filter allow = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
    for (int at = 1; at < LENGTH; at++)
        code[at] = at % 2 && at < LENGTH - 1 ? (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JGE | BPF_K, 4 * at, 1, 0) : allow;
    MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    MUST(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &(struct sock_fprog){LENGTH, code}));
}

static int show(const char *source, const char *place) {
    int tree = MUST(open_tree(AT_FDCWD, source, OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC | AT_RECURSIVE));
    struct mount_attr only_read = {.attr_set = MOUNT_ATTR_RDONLY};
    MUST(mount_setattr(tree, "", AT_EMPTY_PATH | AT_RECURSIVE, &only_read, sizeof only_read));
    MUST(mkdir(place, 0755));
    MUST(move_mount(tree, "", AT_FDCWD, place, MOVE_MOUNT_F_EMPTY_PATH));
    return tree;
}

static int first(int stage, int mounts, int links, int uid, int gid) {
    put("/proc/self/setgroups", "deny", 0);
    put("/proc/self/uid_map", "%d %d 1", uid);
    put("/proc/self/gid_map", "%d %d 1", gid);
    MUST(ioctl(MUST(socket(AF_INET, SOCK_DGRAM, 0)), SIOCSIFFLAGS, &(struct ifreq){.ifr_name = "lo", .ifr_flags = IFF_UP}));
    MUST(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL));
    MUST(mount("tmpfs", "/dev", "tmpfs", 0, NULL));
    MUST(chdir("/dev"));
    MUST(mkdir("proc", 0755));
    MUST(mount("proc", "proc", "proc", 0, NULL));
    MUST(symlink("usr/bin", "bin") | symlink("usr/lib", "lib") | symlink("usr/lib64", "lib64"));

    struct landlock_ruleset_attr rights = {LANDLOCK_ACCESS_FS_EXECUTE | LANDLOCK_ACCESS_FS_READ_FILE};
    int ruleset = stage < 3 ? -1 : MUST(syscall(SYS_landlock_create_ruleset, &rights, sizeof rights, 0));
    char name[16] = "usr";
    for (int count = 0; count < (stage < 2 ? 1 : mounts); sprintf(name, "m%d", ++count)) {
        struct landlock_path_beneath_attr rule = {rights.handled_access_fs, show("/usr", name)};
        if (stage >= 3) MUST(syscall(SYS_landlock_add_rule, ruleset, LANDLOCK_RULE_PATH_BENEATH, &rule, 0));
        close(rule.parent_fd);
    }
    for (int count = 0; stage >= 2 && count < links; count++) {
        sprintf(name, "l%d", count);
        MUST(symlink("usr", name));
    }
    MUST(syscall(SYS_pivot_root, ".", "."));
    MUST(umount2(".", MNT_DETACH));
    if (stage >= 3) {
        filter();
        MUST(syscall(SYS_landlock_restrict_self, ruleset, 0));
    }
    return run((char *[]){"/bin/true", NULL});
}

static int run_allowed(char **words) {
    struct landlock_ruleset_attr rights = {(1 << 15) - 1};
    int ruleset = MUST(syscall(SYS_landlock_create_ruleset, &rights, sizeof rights, 0));
    for (char **top = (char *[]){"/usr", "/etc", "/dev", ".", NULL}; *top; top++) {
        struct landlock_path_beneath_attr rule = {rights.handled_access_fs, MUST(open(*top, O_PATH | O_CLOEXEC))};
        MUST(syscall(SYS_landlock_add_rule, ruleset, LANDLOCK_RULE_PATH_BENEATH, &rule, 0));
    }
    filter();
    MUST(syscall(SYS_landlock_restrict_self, ruleset, 0));
    return MUST(execvp(words[0], words));
}

int main(int count, char **words) {
    if (count > 2 && atoi(words[1]) == 0) return run_allowed(words + 2);
    if (count < 4) return 2;
    int stage = atoi(words[1]), uid = getuid(), gid = getgid();
    if (stage >= 4 && count == 4) return run((char *[]){words[0], words[1], words[2], words[3], "keeper", NULL});
    int all = CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWNET | CLONE_NEWIPC | CLONE_NEWUTS | CLONE_NEWCGROUP;
    pid_t jail = MUST(syscall(SYS_clone, all | SIGCHLD, 0, 0, 0, 0));
    if (jail == 0) _exit(first(stage, atoi(words[2]), atoi(words[3]), uid, gid));
    pid_t gate = stage < 4 ? -1 : MUST(fork());
    if (gate == 0) {
        filter();
        _exit(0);
    }
    return await(jail) | (gate > 0 && await(gate));
}
