// serve ADDRESS TEXT: answers each HTTP request with TEXT and its own port, as it knows that. ADDRESS is a TCP port
// of 127.0.0.1, or the path of a unix socket. With a command after TEXT, it runs that as its child, and ends with it.
#include <arpa/inet.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/un.h>
#include <unistd.h>

static void end(int number) {
    (void)number;
    _exit(0);
}

static int port_of(int socket) {
    struct sockaddr_in own = {0};
    socklen_t length = sizeof own;
    getsockname(socket, (struct sockaddr *)&own, &length);
    return own.sin_family == AF_INET ? ntohs(own.sin_port) : 0;
}

int main(int argc, char **argv) {
    if (argc < 3) {
        return 2;
    }
    int on = 1;
    int is_unix = strchr(argv[1], '/') != NULL;
    int server = socket(is_unix ? AF_UNIX : AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    struct sockaddr_un path = {.sun_family = AF_UNIX};
    struct sockaddr_in port = {.sin_family = AF_INET};
    snprintf(path.sun_path, sizeof path.sun_path, "%s", argv[1]);
    port.sin_port = htons((unsigned short)strtol(argv[1], NULL, 10));
    port.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    setsockopt(server, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    // With this, the kernel would share one port between two sessions.
    setsockopt(server, SOL_SOCKET, SO_REUSEPORT, &on, sizeof on);
    int bound = is_unix ? bind(server, (struct sockaddr *)&path, sizeof path)
                        : bind(server, (struct sockaddr *)&port, sizeof port);
    if (bound != 0 || listen(server, 8) != 0) {
        perror("serve");
        return 1;
    }
    signal(SIGCHLD, end);
    if (argc > 3 && fork() == 0) {
        execvp(argv[3], argv + 3);
        return 127;
    }
    for (;;) {
        char request[4096];
        int client = accept(server, NULL, NULL);
        if (read(client, request, sizeof request) > 0) {
            dprintf(client, "HTTP/1.0 200 OK\r\n\r\n%s on %d\n", argv[2], port_of(server));
        }
        close(client);
    }
}
