/* Preloaded into Debian's Orthanc, which has no setting for its address and would listen on every interface. */
#include <dlfcn.h>
#include <netinet/in.h>

int bind(int socket, const struct sockaddr *address, socklen_t length) {
    int (*real_bind)(int, const struct sockaddr *, socklen_t) = dlsym(RTLD_NEXT, "bind");
    if (address->sa_family != AF_INET) {
        return address->sa_family == AF_INET6 ? -1 : real_bind(socket, address, length);
    }
    struct sockaddr_in loopback = *(const struct sockaddr_in *)address;
    loopback.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    return real_bind(socket, (const struct sockaddr *)&loopback, sizeof loopback);
}
