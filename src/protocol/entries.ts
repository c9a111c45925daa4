// An *entry* is what a move carries for one field: '=' and the value, after '@' and the deadline if the field has a TTL.

/**
 * Defines deadlinesOf(hash, fields), which is what HPEXPIRETIME gives, or an empty list on a server that lacks that
 * command. It asks the ACL whether the command exists, since any other test would add to the server's count of errors.
 *
 * In the very millisecond of its deadline, Redis may still give a field's value, and yet say that there is no such field.
 * That must not pass for a field with no TTL, so an absent field gets a deadline that is long past.
 */
export const DEADLINES = `
local function deadlinesOf(hash, fields)
  if not pcall(redis.acl_check_cmd, 'HPEXPIRETIME', hash, 'FIELDS', '1', '') then return {} end
  local deadlines = redis.call('HPEXPIRETIME', hash, 'FIELDS', #fields, unpack(fields))
  for i = 1, #deadlines do
    if deadlines[i] == -2 then deadlines[i] = 1 end
  end
  return deadlines
end`;

/** For a typed script. Defines entries(key, fields), which gives each field's entry or false. */
export const READING_ENTRIES = `${DEADLINES}
local function entries(key, fields)
  local found = fetch(key, fields)
  local deadlines = LENGTH == 'HLEN' and deadlinesOf(key, fields) or {}
  for i = 1, #found do
    local start = (deadlines[i] or -1) >= 0 and string.format('@%.0f=', deadlines[i]) or '='
    found[i] = found[i] and start .. found[i]
  end
  return found
end`;

/** For a typed script. Defines valueIn(entry), and storeEntry(key, field, entry), which drops a field that has expired. */
export const STORING_ENTRIES = `
local function valueIn(entry) return string.sub(entry, string.find(entry, '=', 1, true) + 1) end
local function storeEntry(key, field, entry)
  store(key, { field, valueIn(entry) })
  local deadline = string.match(entry, '^@(%d+)')
  if deadline then redis.call('HPEXPIREAT', key, deadline, 'FIELDS', 1, field) end
end`;
