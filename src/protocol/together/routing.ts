import { CORE } from './core';
import { defineModule } from './module';

/**
 * Defines murmur3(text), the hash of layout/routing.ts. A product of two 32-bit numbers does not fit a Lua number, so
 * each constant is multiplied in two halves.
 */
export const MURMUR3 = defineModule(
  [],
  `local xor, rotate, left, right = bit.bxor, bit.rol, bit.lshift, bit.rshift
  local function murmur3(text)
    local hash = 0
    for at = 1, #text, 4 do
      local a, b, c, d = string.byte(text, at, at + 3)
      local block = a + (b or 0) * 2 ^ 8 + (c or 0) * 2 ^ 16 + (d or 0) * 2 ^ 24
      block = rotate(left(block * 0xcc9e, 16) + block * 0x2d51, 15)
      hash = xor(hash, left(block * 0x1b87, 16) + block * 0x3593)
      if d then hash = rotate(hash, 13) * 5 + 0xe6546b64 end
    end
    hash = xor(hash, #text)
    hash = xor(hash, right(hash, 16))
    hash = left(hash * 0x85eb, 16) + hash * 0xca6b
    hash = xor(hash, right(hash, 13))
    hash = left(hash * 0xc2b2, 16) + hash * 0xae35
    return xor(hash, right(hash, 16)) % 2 ^ 32
  end`,
);

/**
 * Defines partFor(key, field): the part that has the field, or else the one that is to get it. During a move a field
 * is changed where it is, and a new one goes to the target. So the source gains no element.
 */
export const ROUTING = defineModule(
  [CORE, MURMUR3],
  `local HAS = { hash = 'HEXISTS', set = 'SISMEMBER', zset = 'ZSCORE' }
  local function partFor(key, field)
    local layout = key.layout
    if not layout then return key.name end
    local hash, source = murmur3(field), layout.source
    local part = source and shardName(source, hash % source.count)
    local answer = part and call(HAS[layout.type], part, field)
    if not answer or answer == 0 then part = shardName(layout.home, hash % layout.home.count) end
    key.lastPart = part
    return part
  end`,
);
