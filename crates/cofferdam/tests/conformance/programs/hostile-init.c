/* Stands in for runsc, and so for a guest and its init. It starts as they would, sends the file `once`, and then
 * the file `again` until it is stopped, for a minute at most, and adds a byte to `sent` each time. The files are in the
 * directory SCRIPT. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

static char bytes[1 << 20], heard[1 << 16];

static ssize_t load(const char *path) { return read(open(path, O_RDONLY), bytes, sizeof bytes); }

static void say(ssize_t count) {
    while (access(SCRIPT "/deaf", F_OK) && recv(0, heard, sizeof heard, MSG_DONTWAIT) > 0) {}
    if (send(0, bytes, count, MSG_NOSIGNAL) < 0) sleep(60), _exit(0);
}

int main(int count, char **words) {
    if (count == 2 && !strcmp(words[1], "flags")) return puts("-overlay2 -directfs") < 0;
    write(0, bytes, load(SCRIPT "/booted"));
    for (ssize_t size; (size = read(0, heard, sizeof heard)) > 0 && !memmem(heard, size, "the-command", 11);) {}
    write(0, bytes, load(SCRIPT "/ready"));
    read(0, heard, sizeof heard);
    say(load(SCRIPT "/once"));
    ssize_t size = load(SCRIPT "/again");
    int tally = open(SCRIPT "/sent", O_WRONLY | O_CREAT | O_TRUNC, 0644);
    for (time_t end = time(0) + 60; size > 0 && time(0) < end; write(tally, "", 1)) say(size);
    sleep(60);
}
