#include "shadow.h"

enum { MIN_CHUNK_BYTES = 1 << 14, MAX_CHUNK_BYTES = 1 << 20 };

bool ricci_grow_links(Shadow* shadow) {
    uint32_t capacity = shadow->capacity ? 2 * shadow->capacity : 256;
    Link* larger = capacity ? realloc(shadow->links, (size_t)capacity * sizeof(Link)) : NULL;
    if (!larger) return shadow->failed = true, false;
    shadow->links = larger, shadow->capacity = capacity;
    return true;
}

static Stamps copied(Shadow* shadow, Stamps list) {
    uint32_t last = 0, source = list.next;
    for (list.next = 0; source; source = shadow->links[source].stamps.next) {
        uint32_t link = new_link(shadow);
        if (!link) break;
        shadow->links[link] = shadow->links[source], shadow->links[link].stamps.next = 0;
        *(last ? &shadow->links[last].stamps.next : &list.next) = link, last = link;
    }
    return list;
}

static void* allocate(Shadow* shadow, size_t nbytes) {
    nbytes = (nbytes + sizeof(void*) - 1) & -sizeof(void*);
    if (nbytes > shadow->room_bytes) {
        size_t size = shadow->chunk_bytes = clamped(2 * shadow->chunk_bytes, MIN_CHUNK_BYTES, MAX_CHUNK_BYTES);
        void** chunk = malloc(size);
        if (!chunk) return shadow->failed = true, NULL;
        *chunk = shadow->chunks, shadow->chunks = chunk;
        shadow->room = (char*)(chunk + 1), shadow->room_bytes = size - sizeof(void*);
    }
    shadow->room += nbytes, shadow->room_bytes -= nbytes;
    return memset(shadow->room - nbytes, 0, nbytes);
}

static Stamps* new_lists(Shadow* shadow, uint32_t cell_bits) {
    size_t nbytes = (PAGE_BYTES >> cell_bits) * sizeof(Stamps);
    void** spare = shadow->spare_lists[cell_bits];
    if (!spare) return allocate(shadow, nbytes);
    shadow->spare_lists[cell_bits] = *spare;
    return memset(spare, 0, nbytes);
}

static void free_lists(Shadow* shadow, Page* page) {
    for (int list = 0; list < LISTS; list++) {
        if (!page->lists[list]) continue;
        memcpy(page->lists[list], &shadow->spare_lists[page->cell_bits], sizeof(void*));
        shadow->spare_lists[page->cell_bits] = page->lists[list];
    }
}

static bool split_cells(Shadow* shadow, Page* page, uint32_t cell_bits) {
    Page split = *page;
    uint32_t split_bits = page->cell_bits - cell_bits;
    split.cell_bits = cell_bits;
    for (int list = 0; list < LISTS; list++)
        if (page->lists[list] && !(split.lists[list] = new_lists(shadow, cell_bits))) return false;
    for (int list = 0; list < LISTS; list++)
        for (uint32_t cell = PAGE_BYTES >> cell_bits; page->lists[list] && cell--;) {
            /* Part 0 comes last, and takes over the links. */
            Stamps whole = page->lists[list][cell >> split_bits];
            uint32_t part = cell & low_bits(split_bits);
            split.lists[list][cell] = part ? copied(shadow, whole) : whole;
            for (Stamps* each = &split.lists[list][cell]; each; each = next_in(shadow, each))
                each->stamp = part_of_stamp(each->stamp, part, split_bits);
        }
    free_lists(shadow, page);
    return *page = split, true;
}

bool ricci_fit_page(Shadow* shadow, Page* page, int list, uint32_t offset, uint32_t nbytes) {
    uint32_t cell_bits = lowest_bit(offset | nbytes | PAGE_BYTES);
    if (!page->lists[WRITES] && !page->lists[READS] && !page->lists[STRONG]) page->cell_bits = cell_bits;
    if (cell_bits < page->cell_bits && !split_cells(shadow, page, cell_bits)) return false;
    return page->lists[list] || (page->lists[list] = new_lists(shadow, page->cell_bits));
}

static void clear_cells(Shadow* shadow, Page* page, uint32_t start, uint32_t end) {
    for (int list = 0; list < LISTS; list++)
        for (uint32_t at = start; page->lists[list] && at < end; at += 1 << page->cell_bits)
            clear_stamps(shadow, &page->lists[list][at >> page->cell_bits]);
}

void ricci_clear_page(Shadow* shadow, Page* page) {
    clear_cells(shadow, page, 0, PAGE_BYTES);
    free_lists(shadow, page);
    *page = (Page){0};
}

Page* ricci_page_at(Shadow* shadow, Map* pages, uint64_t address, uint64_t owner) {
    void** place = map_place(pages, address >> PAGE_BITS);
    if (place && !*place) *place = allocate(shadow, sizeof(Page));
    Page* page = place ? *place : NULL;
    if (!page) return shadow->failed = true, NULL;
    if (page->owner != owner) ricci_clear_page(shadow, page);
    return page->owner = owner, page;
}

void ricci_forget(Shadow* shadow, Map* pages, uint64_t address, uint64_t nbytes) {
    for (uint64_t end = address + nbytes, part; pages->count && address < end; address += part) {
        uint32_t offset = address % PAGE_BYTES;
        Page* page = map_get(pages, address >> PAGE_BITS);
        part = end - address < PAGE_BYTES - offset ? end - address : PAGE_BYTES - offset;
        if (page && part == PAGE_BYTES) ricci_clear_page(shadow, page);
        else if (page && ricci_fit_page(shadow, page, WRITES, offset, part))
            clear_cells(shadow, page, offset, offset + part);
    }
}

void ricci_free_shadow(Shadow* shadow, Map* pages) {
    for (void *chunk = shadow->chunks, *next; chunk; chunk = next) next = *(void**)chunk, free(chunk);
    free(shadow->links), map_clear(pages);
    *shadow = (Shadow){0};
}
