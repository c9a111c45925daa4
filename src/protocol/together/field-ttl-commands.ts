import { ENDING, PARTS, TRIALS } from './core';
import { OPENING_TO_WRITE } from './field-commands';
import { defineModule } from './module';
import { ROUTING } from './routing';

// The hash commands that list their fields after FIELDS and a count. Servers differ in the options that they take, so
// the options go to each field's part as they were given, and the server checks them with the first field.

/**
 * Defines noteFieldTtl(key), and storeField(key, field, value, deadline), where a negative deadline is none. The
 * script's reply tells the client of a key's first per-field TTL, and the client notes that in the manifest.
 */
export const STORING_FIELDS = defineModule(
  [ROUTING],
  `local function noteFieldTtl(key)
    if key.layout and not key.layout.fieldTtls then
      noteChange(key)
      key.gotFieldTtl = 1
    end
  end
  local function storeField(key, field, value, deadline)
    local part = partFor(key, field)
    call('HSET', part, field, value)
    if deadline >= 0 then
      call('HPEXPIREAT', part, string.format('%.0f', deadline), 'FIELDS', 1, field)
      noteFieldTtl(key)
    end
  end`,
);

/**
 * Defines:
 * - listIn(words, width), which finds the list of fields, and gives the places of its first and last word. If the list
 *   is malformed, it fails as the server does. `width` is the number of words for each field.
 * - wordsFor(list, at, width, isLeftOut), the command for the one field at that place, without the options in the set
 *   `isLeftOut`.
 * - optionsOf(list), the set of the command's options, and givesTtl(options).
 */
const FIELD_LISTS = defineModule(
  [TRIALS],
  `local function listIn(words, width)
    local key = keys[words[2]]
    -- Whether a bad option or a wrong type comes first depends on the command. A fence has a wrong type too.
    if key.layout and key.layout.type ~= 'hash' and exists(key) then call(unpack(words, 1, math.min(#words, 999))) end
    for at = 3, #words - 1 do
      if string.upper(words[at]) == 'FIELDS' then
        local last = string.find(words[at + 1], '^[1-9]%d*$') and at + 1 + words[at + 1] * width
        if last == #words then return { words = words, first = at + 2, last = last } end
        if last and last < #words then
          tryOut(words, { 2 })
          return { words = words, first = at + 2, last = last }
        end
        break
      end
    end
    tryOut(words, { 2 })
    fail('ERR syntax error')
  end
  local function wordsFor(list, at, width, isLeftOut)
    local words, one = list.words, {}
    for index = 1, list.first - 2 do
      if index < 3 or not (isLeftOut and isLeftOut[string.upper(words[index])]) then one[#one + 1] = words[index] end
    end
    one[#one + 1] = 1
    for offset = 0, width - 1 do one[#one + 1] = words[at + offset] end
    for index = list.last + 1, #words do
      if not (isLeftOut and isLeftOut[string.upper(words[index])]) then one[#one + 1] = words[index] end
    end
    return one
  end
  local function optionsOf(list)
    local options = {}
    for index = 3, list.first - 3 do options[string.upper(list.words[index])] = true end
    for index = list.last + 1, #list.words do options[string.upper(list.words[index])] = true end
    return options
  end
  local function givesTtl(options) return options.EX or options.PX or options.EXAT or options.PXAT end`,
);

/** STOREENTRIES is STORE_ENTRIES of collections/timed-fields.ts for a whole key. */
export const LISTED_FIELDS = defineModule(
  [ROUTING, PARTS, ENDING, OPENING_TO_WRITE, STORING_FIELDS, FIELD_LISTS],
  `function commands.HTTL(words)
    local list, replies = listIn(words, 1), {}
    local key = open(words[2], 'hash')
    for at = list.first, list.last do
      local one = wordsFor(list, at, 1)
      one[2] = partFor(key, words[at])
      replies[#replies + 1] = call(unpack(one))[1]
    end
    return replies
  end
  for _, name in ipairs({ 'HPTTL', 'HEXPIRETIME', 'HPEXPIRETIME', 'HPERSIST' }) do commands[name] = commands.HTTL end
  function commands.HGETDEL(words)
    local replies, key = commands.HTTL(words), keys[words[2]]
    afterRemoval(key)
    return replies
  end
  function commands.HEXPIRE(words)
    local replies, key = commands.HGETDEL(words), keys[words[2]]
    for _, reply in ipairs(replies) do
      local hasTtl = reply == 1 or (words[1] == 'HGETEX' and reply and givesTtl(optionsOf(listIn(words, 1))))
      if hasTtl then
        noteFieldTtl(key)
        break
      end
    end
    return replies
  end
  for _, name in ipairs({ 'HPEXPIRE', 'HEXPIREAT', 'HPEXPIREAT', 'HGETEX' }) do commands[name] = commands.HEXPIRE end
  local CONDITIONS = { NX = true, XX = true, FNX = true, FXX = true }
  local function conditionsHold(key, list, options)
    if (options.NX and exists(key)) or (options.XX and not exists(key)) then return false end
    for at = list.first, (options.FNX or options.FXX) and list.last or 0, 2 do
      local field = list.words[at]
      if call('HEXISTS', partFor(key, field), field) ~= (options.FXX and 1 or 0) then return false end
    end
    return true
  end
  function commands.HSETEX(words)
    local list = listIn(words, 2)
    local options = optionsOf(list)
    if options.NX or options.XX or options.FNX or options.FXX then
      tryOut(wordsFor(list, list.first, 2), { 2 })
      if not conditionsHold(open(words[2], 'hash'), list, options) then return 0 end
    end
    local key = openToWrite(words[2], 'hash')
    for at = list.first, list.last, 2 do
      local one = wordsFor(list, at, 2, CONDITIONS)
      one[2] = partFor(key, words[at])
      call(unpack(one))
    end
    if givesTtl(options) then
      noteFieldTtl(key)
      afterRemoval(key)
    end
    return 1
  end
  function commands.STOREENTRIES(words)
    local key = openToWrite(words[2], 'hash')
    for at = 3, #words, 2 do
      local deadline, value = string.match(words[at + 1], '^@?(%d*)=(.*)$')
      storeField(key, words[at], value, tonumber(deadline) or -1)
    end
    return 0
  end`,
);
