#include "footprints.h"

/* The newest write to a cell. A weak write empties the list of strong accesses, so any in that are newer. */
static const Stamp* last_write(const Shadow* shadow, const Page* page, uint32_t cell) {
    if (page->lists[STRONG])
        EACH_STAMP(each, shadow, &page->lists[STRONG][cell]) {
            if (each->stamp.traits & TRAIT_WRITES) return &each->stamp;
        }
    return page->lists[WRITES] && page->lists[WRITES][cell].stamp.lanes ? &page->lists[WRITES][cell].stamp : NULL;
}

/* The access to a cell that conflicts with the most. */
static const Stamp* strongest_claim(const Shadow* shadow, const Page* page, uint32_t cell) {
    if (page->lists[WRITES] && page->lists[WRITES][cell].stamp.lanes) return &page->lists[WRITES][cell].stamp;
    const Stamp* write = last_write(shadow, page, cell);
    for (int list = READS; !write && list <= STRONG; list++)
        if (page->lists[list] && page->lists[list][cell].stamp.lanes) return &page->lists[list][cell].stamp;
    return write;
}

static int by_address(const void* a, const void* b) {
    uint64_t first = unskewed(((const MapEntry*)a)->key << PAGE_BITS),
             second = unskewed(((const MapEntry*)b)->key << PAGE_BITS);
    return (first > second) - (first < second);
}

static bool append(Footprint* footprint, size_t* capacity, Touch touch) {
    Touch* last = footprint->count ? &footprint->touches[footprint->count - 1] : NULL;
    if (last && last->end == touch.start && last->op == touch.op && last->writes == touch.writes &&
        last->owner == touch.owner && last->batch == touch.batch)
        return last->end = touch.end, true;
    if (footprint->count == *capacity) {
        Touch* larger = realloc(footprint->touches, (*capacity = 2 * *capacity + 8) * sizeof(Touch));
        if (!larger) return false;
        footprint->touches = larger;
    }
    footprint->touches[footprint->count++] = touch;
    return true;
}

bool ricci_make_footprint(const Shadow* shadow, const Map* pages, Footprint* footprint) {
    MapEntry *sorted = malloc((pages->count + 1) * sizeof(MapEntry)), *end = sorted;
    if (!sorted) return false;
    EACH_ENTRY(entry, pages) *end++ = *entry;
    qsort(sorted, pages->count, sizeof(MapEntry), by_address);
    size_t capacity = 0;
    bool has_room = true;
    for (const MapEntry* entry = sorted; has_room && entry < end; entry++) {
        const Page* page = entry->value;
        for (uint32_t at = 0; has_room && page && at < PAGE_BYTES; at += 1 << page->cell_bits) {
            const Stamp* stamp = strongest_claim(shadow, page, at >> page->cell_bits);
            uint64_t start = unskewed(entry->key << PAGE_BITS) + at;
            if (!stamp) continue;
            Touch touch = {start,     start + (1 << page->cell_bits), page->owner,
                           stamp->op, stamp->traits & TRAIT_WRITES,   scope_of(*stamp)};
            has_room = append(footprint, &capacity, touch);
        }
    }
    return free(sorted), has_room;
}

bool ricci_merge_footprints(Footprint* footprint, const Footprint* other) {
    Footprint merged = {0};
    size_t capacity = 0, a = 0, b = 0;
    for (uint64_t at = 0;;) {
        while (a < footprint->count && footprint->touches[a].end <= at) a++;
        while (b < other->count && other->touches[b].end <= at) b++;
        if (a == footprint->count && b == other->count) break;
        Touch none = {UINT64_MAX}, first = a < footprint->count ? footprint->touches[a] : none,
              second = b < other->count ? other->touches[b] : none;
        if (first.start < at) first.start = at;
        if (second.start < at) second.start = at;
        bool is_first = first.start == second.start ? first.batch < second.batch : first.start < second.start;
        Touch next = is_first ? first : second, rival = is_first ? second : first;
        if (rival.start > next.start && rival.start < next.end) next.end = rival.start;
        if (!append(&merged, &capacity, next)) return free(merged.touches), false;
        at = next.end;
    }
    free(footprint->touches);
    return *footprint = merged, true;
}

void ricci_free_findings(Findings* findings) {
    free(findings->footprint.touches), ricci_free_shadow(&findings->history.shadow, &findings->history.pages);
}

const Touch* ricci_find_conflict(const Footprint* footprint, Touch touch) {
    size_t low = 0, high = footprint->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (footprint->touches[middle].end <= touch.start) low = middle + 1;
        else high = middle;
    }
    for (; low < footprint->count && footprint->touches[low].start < touch.end; low++) {
        const Touch* other = &footprint->touches[low];
        if (other->owner == touch.owner && (other->writes || touch.writes) && !(other->is_strong && touch.is_strong))
            return other;
    }
    return NULL;
}

bool ricci_add_to_history(History* history, const Shadow* shadow, const Map* pages, uint32_t launch, const Move* move) {
    EACH_ENTRY(entry, pages) {
        const Page* page = entry->value;
        if (!page || (!page->lists[WRITES] && !page->lists[STRONG])) continue;
        if (move && page->owner != move->owner) continue;
        uint64_t start = unskewed(entry->key << PAGE_BITS) + (move ? move->shift : 0);
        uint32_t widest = 1 << lowest_bit(start | 1 << page->cell_bits);
        Page* kept = NULL;
        for (uint32_t at = 0; at < PAGE_BYTES; at += 1 << kept->cell_bits) {
            if (!at || (start + at) % PAGE_BYTES == 0) {
                kept = ricci_page_at(&history->shadow, &history->pages, start + at, move ? 0 : page->owner);
                if (!kept || !ricci_fit_page(&history->shadow, kept, WRITES, 0, widest)) return false;
            }
            const Stamp* write = last_write(shadow, page, at >> page->cell_bits);
            Stamp* stamp = &kept->lists[WRITES][(start + at) % PAGE_BYTES >> kept->cell_bits].stamp;
            uint32_t part = at % (1 << page->cell_bits) >> kept->cell_bits;
            if (write) *stamp = part_of_stamp(*write, part, page->cell_bits - kept->cell_bits), stamp->time = launch;
        }
    }
    return true;
}

Stamp ricci_last_write(const History* history, uint64_t address, uint64_t owner) {
    const Page* page = map_get(&history->pages, address >> PAGE_BITS);
    const Stamp* write = page && page->owner == owner
                             ? last_write(&history->shadow, page, address % PAGE_BYTES >> page->cell_bits)
                             : NULL;
    return write ? part_of_stamp(*write, address & low_bits(page->cell_bits), page->cell_bits) : (Stamp){0};
}
