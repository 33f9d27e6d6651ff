#include "shadow.h"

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

static bool split_cells(Shadow* shadow, Page* page, uint32_t cell_bits) {
    uint32_t count = PAGE_BYTES >> cell_bits, split_bits = page->cell_bits - cell_bits;
    for (int list = 0; list < LISTS; list++) {
        Stamps* larger = page->lists[list] ? realloc(page->lists[list], count * sizeof(Stamps)) : NULL;
        if (page->lists[list] && !larger) return false;
        page->lists[list] = larger;
    }
    for (int list = 0; list < LISTS; list++)
        for (uint32_t cell = count; page->lists[list] && cell--;) {
            Stamps whole = page->lists[list][cell >> split_bits];
            page->lists[list][cell] = cell & low_bits(split_bits) ? copied(shadow, whole) : whole;
        }
    page->cell_bits = cell_bits;
    return true;
}

bool ricci_fit_page(Shadow* shadow, Page* page, int list, uint32_t offset, uint32_t nbytes) {
    uint32_t cell_bits = lowest_bit(offset | nbytes | PAGE_BYTES);
    if (!page->lists[WRITES] && !page->lists[READS] && !page->lists[STRONG]) page->cell_bits = cell_bits;
    if (cell_bits < page->cell_bits && !split_cells(shadow, page, cell_bits)) return shadow->failed = true, false;
    if (!page->lists[list]) page->lists[list] = calloc(PAGE_BYTES >> page->cell_bits, sizeof(Stamps));
    return page->lists[list] || (shadow->failed = true, false);
}

static void clear_cells(Shadow* shadow, Page* page, uint32_t start, uint32_t end) {
    for (int list = 0; list < LISTS; list++)
        for (uint32_t at = start; page->lists[list] && at < end; at += 1 << page->cell_bits)
            clear_stamps(shadow, &page->lists[list][at >> page->cell_bits]);
}

static void free_lists(Page* page) {
    for (int list = 0; list < LISTS; list++) free(page->lists[list]);
}

void ricci_clear_page(Shadow* shadow, Page* page) {
    clear_cells(shadow, page, 0, PAGE_BYTES);
    free_lists(page);
    *page = (Page){0};
}

Page* ricci_page_at(Shadow* shadow, Map* pages, uint64_t address, uint64_t owner) {
    void** place = map_place(pages, address >> PAGE_BITS);
    if (place && !*place) *place = calloc(1, sizeof(Page));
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

void ricci_free_pages(Map* pages) {
    EACH_ENTRY(entry, pages) {
        if (entry->value) free_lists(entry->value);
        free(entry->value);
    }
    map_clear(pages);
}
