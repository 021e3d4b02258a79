/* unload_library LIBRARY KEY_FILE TARGET: loads it, reads a block and unloads it, again and again.
 */
#include <dlfcn.h>
#include <err.h>
#include <pthread.h>
#include <rdma-nbd.h>

#define SYMBOL(library, name) ((typeof(name) *)dlsym(library, #name))

static void *load_use_and_unload(void *argument)
{
	char **argv = argument;
	void *library = dlopen(argv[1], RTLD_NOW);
	struct rdma_nbd_options options = {sizeof(options), RDMA_NBD_READ_ONLY,
					   .key_file = argv[2]};
	struct rdma_nbd *handle;
	char block[512];

	if (library == NULL)
		errx(1, "%s", dlerror());
	if (SYMBOL(library, rdma_nbd_open)(argv[3], &options, &handle) < 0 ||
	    SYMBOL(library, rdma_nbd_read)(handle, block, sizeof(block), 0) < 0 ||
	    SYMBOL(library, rdma_nbd_close)(handle) < 0)
		errx(1, "%s", SYMBOL(library, rdma_nbd_last_error)());
	if (dlclose(library) != 0 || dlopen(argv[1], RTLD_NOW | RTLD_NOLOAD) != NULL)
		errx(1, "the library has stayed loaded");
	return NULL;
}

/* Each in a thread that then ends, which would run any destructor that the library had left. */
int main(int argc, char **argv)
{
	for (int i = 0; i < 5; i++) {
		pthread_t thread;

		if (pthread_create(&thread, NULL, load_use_and_unload, argv) != 0)
			errx(1, "cannot start a thread");
		pthread_join(thread, NULL);
	}
	return 0;
}
