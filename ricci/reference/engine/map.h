/* A hash table from nonzero integers to pointers. A zeroed one is empty. */
#ifndef RICCI_MAP_H
#define RICCI_MAP_H

#include <stdint.h>
#include <stdlib.h>

typedef struct {
    uint64_t key;
    void* value;
} MapEntry;

typedef struct {
    MapEntry* entries;
    size_t count, capacity;
} Map;

#define EACH_ENTRY(entry, map)                                                                         \
    for (MapEntry* entry = (map)->entries; entry && entry < (map)->entries + (map)->capacity; entry++) \
        if (entry->key)

static inline MapEntry* map_probe(const Map* map, uint64_t key) {
    /* Four neighbouring keys share a cache line. */
    size_t at = (((key >> 2) * UINT64_C(0x9E3779B97F4A7C15) >> 32) * 4 + (key & 3)) & (map->capacity - 1);
    while (map->entries[at].key && map->entries[at].key != key) at = (at + 1) & (map->capacity - 1);
    return &map->entries[at];
}

static inline void* map_get(const Map* map, uint64_t key) { return map->count ? map_probe(map, key)->value : NULL; }

/* Where the key's value is, which starts as NULL. Returns NULL if there is no memory. */
static inline void** map_place(Map* map, uint64_t key) {
    if (2 * map->count >= map->capacity) {
        size_t capacity = map->capacity ? 2 * map->capacity : 16;
        Map larger = {calloc(capacity, sizeof(MapEntry)), map->count, capacity};
        if (!larger.entries) return NULL;
        EACH_ENTRY(entry, map) *map_probe(&larger, entry->key) = *entry;
        free(map->entries);
        *map = larger;
    }
    MapEntry* entry = map_probe(map, key);
    map->count += !entry->key, entry->key = key;
    return &entry->value;
}

static inline void map_clear(Map* map) { free(map->entries), *map = (Map){0}; }

#endif
