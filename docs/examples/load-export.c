/*
 * Loads a whole export into memory, with many reads in flight and no copy, as a program would load
 * a model or an index. Then it writes that memory out:  load-export HOST/EXPORT | sha256sum
 */
#include <err.h>
#include <rdma-nbd.h>
#include <stdio.h>
#include <stdlib.h>

enum {
	DEPTH = 16,
	READ_BYTES = 1 << 20,
};

static int check(int result)
{
	if (result < 0)
		errx(1, "%s", rdma_nbd_last_error());
	return result;
}

static void on_log(void *context, enum rdma_nbd_log_level level, const char *line)
{
	warnx("%s", line);
}

static void load(struct rdma_nbd *disk, char *memory, uint64_t size)
{
	struct rdma_nbd_request requests[DEPTH], *idle[DEPTH];
	struct rdma_nbd_queue *queue;
	uint64_t asked = 0, loaded = 0;
	int idle_count = DEPTH;

	check(rdma_nbd_get_queue(disk, 0, &queue));
	for (int i = 0; i < DEPTH; i++)
		idle[i] = &requests[i];
	while (loaded < size) {
		int count = 0;

		for (; count < idle_count && asked < size; asked += READ_BYTES)
			*idle[count++] = (struct rdma_nbd_request){
				.struct_size = sizeof(struct rdma_nbd_request),
				.command = RDMA_NBD_CMD_READ,
				.offset = asked,
				.length = size - asked < READ_BYTES ? size - asked : READ_BYTES,
				.data = memory + asked,
			};
		/* The queue is deeper than DEPTH, so it takes them all. */
		check(rdma_nbd_submit(queue, idle, count));
		idle_count = check(rdma_nbd_poll(queue, idle, DEPTH, -1));
		for (int i = 0; i < idle_count; i++) {
			check(rdma_nbd_check(disk, idle[i]));
			loaded += idle[i]->length;
		}
	}
}

int main(int argc, char **argv)
{
	struct rdma_nbd_options options = {
		.struct_size = sizeof(options), .flags = RDMA_NBD_READ_ONLY, .log = on_log};
	struct rdma_nbd_info info = {.struct_size = sizeof(info)};
	struct rdma_nbd *disk;

	check(rdma_nbd_open(argv[1], &options, &disk));
	check(rdma_nbd_get_info(disk, &info));

	char *memory = malloc(info.size);

	if (memory == NULL)
		err(1, "cannot hold %s in memory", info.export_name);
	/* Past the memlock limit this fails, and the load still works, through a copy. */
	if (rdma_nbd_register(disk, memory, info.size) < 0)
		warnx("%s", rdma_nbd_last_error());
	load(disk, memory, info.size);
	/* From here on the server can no longer write to the memory. */
	check(rdma_nbd_close(disk));

	int status = fwrite(memory, info.size, 1, stdout) == 1 ? 0 : 1;

	free(memory);
	return status;
}
