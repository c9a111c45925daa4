import type { CollectionType } from '../../protocol/collection-types';
import { FREE_GARBAGE } from '../../redis/lua-garbage';

/**
 * Lua that defines eachBucket(key, cursor, count, mostBytes, visit), a scan of about `count` elements that stops short
 * of `mostBytes`. It goes by hash table buckets, the least that a scan can give, and calls visit(items, bytes) with each.
 * The first bucket is visited whatever its size, so that a scan always advances. It returns the next cursor.
 *
 * A reply counts towards maxmemory until it has been sent, so a big one makes Redis evict keys. What a script only
 * looks at is freed before the script ends.
 */
export function bucketScan({ scan, scanWidth }: CollectionType): string {
  return `
local function visitBuckets(key, cursor, count, mostBytes, visit)
  local elements, total = 0, 0
  for _ = 1, count do
    local reply = redis.call('${scan}', key, cursor, 'COUNT', 1)
    local items, bytes = reply[2], 0
    for _, item in ipairs(items) do bytes = bytes + #item end
    if elements > 0 and total + bytes > mostBytes then break end
    if #items > 0 then visit(items, bytes) end
    cursor = reply[1]
    elements = elements + #items / ${scanWidth}
    total = total + bytes
    if cursor == '0' or elements >= count or total >= mostBytes then break end
  end
  return cursor
end
local function eachBucket(...)
  local cursor = visitBuckets(...)
  ${FREE_GARBAGE}
  return cursor
end`;
}
