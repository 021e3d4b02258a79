/* Prints the first block of an export:  read-block HOST/EXPORT | xxd */
#include <err.h>
#include <rdma-nbd.h>
#include <stdio.h>

int main(int argc, char **argv)
{
	struct rdma_nbd_options options = {.struct_size = sizeof(options),
					   .flags = RDMA_NBD_READ_ONLY};
	struct rdma_nbd *disk;
	char block[512];

	if (rdma_nbd_open(argv[1], &options, &disk) < 0 ||
	    rdma_nbd_read(disk, block, sizeof(block), 0) < 0 || rdma_nbd_close(disk) < 0)
		errx(1, "%s", rdma_nbd_last_error());
	return fwrite(block, sizeof(block), 1, stdout) == 1 ? 0 : 1;
}
