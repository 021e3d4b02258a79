/*
 * Stands in for the product's memory, clock and log. The linker's --wrap (see sim.mk) sends each
 * call of NAME to __wrap_NAME, and offers the original as __real_NAME.
 */
#include <search.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/log.h"
#include "tests/sim/world/process.h"

#define WRAPPER_OF(name) __asm__("__wrap_" #name)
#define ORIGINAL_OF(name) __asm__("__real_" #name)

void *sim_allocate(size_t size) WRAPPER_OF(allocate);
void sim_free(void *memory) WRAPPER_OF(free);
void real_free(void *memory) ORIGINAL_OF(free);
void *sim_pages_map(size_t size) WRAPPER_OF(pages_map);
void *real_pages_map(size_t size) ORIGINAL_OF(pages_map);
void *sim_pages_map_at_random(size_t size, size_t alignment) WRAPPER_OF(pages_map_at_random);
void sim_pages_unmap(void *pages, size_t size) WRAPPER_OF(pages_unmap);
void real_pages_unmap(void *pages, size_t size) ORIGINAL_OF(pages_unmap);
uint64_t sim_clock_now(void) WRAPPER_OF(clock_now);
void sim_log_line(enum log_level level, const char *format, ...) WRAPPER_OF(log_line)
	PRINTF_LIKE(2);
bool sim_log_limit_admits(struct log_limit *limit) WRAPPER_OF(log_limit_admits);

struct mapping {
	struct list node;
	void *pages;
	size_t size;
};

static int compare_addresses(const void *a, const void *b)
{
	return ((uintptr_t)a > (uintptr_t)b) - ((uintptr_t)a < (uintptr_t)b);
}

void *sim_allocate(size_t size)
{
	void *memory = world_allocate(max_u64(size, 1));

	tsearch(memory, &current_process->allocations, compare_addresses);
	return memory;
}

void sim_free(void *memory)
{
	if (current_process != NULL)
		tdelete(memory, &current_process->allocations, compare_addresses);
	real_free(memory);
}

void *sim_pages_map(size_t size)
{
	struct mapping *mapping = world_allocate(sizeof(*mapping));

	mapping->pages = real_pages_map(size);
	mapping->size = size;
	list_append(&current_process->mappings, &mapping->node);
	return mapping->pages;
}

/* The tries that it takes would make a run depend on more than its seed. */
void *sim_pages_map_at_random(size_t size, size_t alignment)
{
	return sim_pages_map(size);
}

static void unmap(struct mapping *mapping)
{
	real_pages_unmap(mapping->pages, mapping->size);
	list_remove(&mapping->node);
	real_free(mapping);
}

void sim_pages_unmap(void *pages, size_t size)
{
	list_for_each(mapping, &current_process->mappings, struct mapping, node) {
		if (mapping->pages == pages && mapping->size == size) {
			unmap(mapping);
			return;
		}
	}
	require(pages == NULL, "%s unmaps what it has not mapped", current_process->name);
}

void process_release_memory(struct process *process, enum ending ending)
{
	require(ending != ENDING_EXIT ||
			(process->allocations == NULL && list_is_empty(&process->mappings)),
		"leak: %s exits with memory allocated or mapped", process->name);
	tdestroy(process->allocations, real_free);
	list_for_each(mapping, &process->mappings, struct mapping, node)
		unmap(mapping);
}

uint64_t sim_clock_now(void)
{
	return world_now();
}

void sim_log_line(enum log_level level, const char *format, ...)
{
	struct error line;
	va_list arguments;

	if (!world_is_traced)
		return;
	va_start(arguments, format);
	vsnprintf(line.text, sizeof(line.text), format, arguments);
	va_end(arguments);
	world_print(current_process->name, "log: %s", line.text);
}

bool sim_log_limit_admits(struct log_limit *limit)
{
	return true;
}
