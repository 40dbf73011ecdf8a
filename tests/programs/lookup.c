/* Connects to a name and port with the C library's own resolver, and asks for a page. */
#include <netdb.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

int main(int count, char **words) {
    struct addrinfo hints = {.ai_flags = AI_ADDRCONFIG, .ai_socktype = SOCK_STREAM}, *found;
    if (count != 3 || getaddrinfo(words[1], words[2], &hints, &found)) return 2;
    int fd = socket(found->ai_family, SOCK_STREAM, 0);
    if (connect(fd, found->ai_addr, found->ai_addrlen)) return 3;
    dprintf(fd, "GET /c HTTP/1.0\r\nHost: %s\r\n\r\n", words[1]);
    char page[512];
    for (ssize_t length; (length = read(fd, page, sizeof page)) > 0;) fwrite(page, 1, length, stdout);
    return 0;
}
