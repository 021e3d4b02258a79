/* Sends replies, many to a system call, with their data straight from the pool. */
#include "client/nbd/conn.h"

enum {
	PARTS_MAX = 256
};

struct batch {
	struct iovec parts[PARTS_MAX];
	size_t part_count;
	size_t size;
};

void nbd_output_status(struct nbd_conn *conn, struct nbd_request *request)
{
	request->header = nbd_reply_status(&request->command, &conn->negotiated, request->error);
	request->position = request->frame_end = request->data_bytes = 0;
	request->data = NULL;
	list_append(&conn->output.replies, &request->node);
	nbd_conn_schedule(conn);
}

static void add_part(struct batch *batch, void *bytes, size_t size)
{
	if (size == 0)
		return;
	batch->parts[batch->part_count++] = (struct iovec){bytes, size};
	batch->size += size;
}

static void gather(struct nbd_output *output, struct batch *batch)
{
	batch->part_count = batch->size = 0;
	list_for_each(request, &output->replies, struct nbd_request, node) {
		add_part(batch, request->header.bytes + request->header_sent,
			 request->header.size - request->header_sent);
		add_part(batch, request->data, request->data_bytes);
		if (request->position + request->data_bytes < request->frame_end ||
		    batch->part_count + 2 > PARTS_MAX)
			break;
	}
}

/* Credits the first reply with its part of the bytes sent, and gives the rest. */
static size_t retire_first(struct nbd_conn *conn, size_t count)
{
	struct nbd_request *request = list_first(&conn->output.replies, struct nbd_request, node);
	size_t of_header = min_u64(count, request->header.size - request->header_sent);
	uint32_t of_data = (uint32_t)min_u64(count - of_header, request->data_bytes);

	request->header_sent += (uint8_t)of_header;
	if (of_data > 0) {
		request->data += of_data;
		request->data_bytes -= of_data;
		request->position += of_data;
	}
	if (request->header_sent == request->header.size && request->data_bytes == 0) {
		list_remove(&request->node);
		if (request->data != NULL)
			nbd_reads_data_sent(conn, request);
		else
			nbd_request_free(conn, request);
	}
	return count - of_header - of_data;
}

static void send_batch(struct nbd_conn *conn)
{
	struct nbd_output *output = &conn->output;
	struct batch batch;

	gather(output, &batch);

	struct msghdr message = {.msg_iov = batch.parts, .msg_iovlen = batch.part_count};
	ssize_t result = sendmsg(conn->fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
	size_t count = result > 0 ? (size_t)result : 0;

	if (result < 0 && errno != EAGAIN) {
		nbd_conn_close(conn);
		return;
	}
	if (count < batch.size)
		output->state = NBD_OUTPUT_BLOCKED;
	output->sent_bytes += count;
	while (count > 0)
		count = retire_first(conn, count);
}

void nbd_output_advance(struct nbd_conn *conn)
{
	struct nbd_output *output = &conn->output;

	while (conn->state == NBD_CONN_OPEN && output->state == NBD_OUTPUT_FLOWING &&
	       output->interrupted == NULL && !list_is_empty(&output->replies))
		send_batch(conn);
}
