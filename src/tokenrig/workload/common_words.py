"""Everyday English words that are one token in most vocabularies, with or without a space before them."""

_WORDS = """
about above act add after again against age ago air all allow almost alone along also always among amount and animal
another answer any apply are area arm around art ask away baby back bad bag ball band bank bar base bear beat bed been
before begin being below best better between big bill bird bit black block blood blue board boat body book born both
bottom box boy brain bread break bridge bright brother brown build burn business but buy call camp can car card care
case cat catch cause cell center central certain chain chair change charge check child choice church circle city claim
class clean clear clock close cloud code cold college color come common company complete condition control cook cool
copy corn cost could count country course court cover create cross cup current cut dark data date day deal deep degree
design detail develop did different direct distance doctor does dog done door double down draw dream drive drop dry
during each early earth east easy eat edge effect egg eight either else end energy engine enough enter equal even
event ever every example eye face fact fair fall family far farm fast father feed feel feet few field figure file fill
film final find fine fire first fish fit five flat floor flow flower fly follow food foot for force forest form
forward found four frame free fresh friend from front fruit full fun future game gas general get girl give glass goal
gold good grass great green ground group grow guide had hair half hall hand happy hard has hat have head health heart
heat heavy held help her here high hill him his history hit hold hole home horse hot hour house how human ice image
inside interest into iron issue item its job join jump just keep key kind king know lake land language large last late
later law lead learn leave left leg length less let letter level life lift light like limit line link list little live
load local long look lost lot love low machine made mail main major make man many map mark market master match matter
may mean member memory metal method middle might mile mind minute miss model modern money month moon more most mother
mouth move much music must name nation natural near need never new news next night nine normal north not note nothing
now number object off offer office often oil old once one only open order other our out over own page pair paper
parent park part party pass past path pattern pay peace people perhaps period person phone pick picture piece place
plain plan plane plant play please point pool poor port position post power practice present press price print problem
process product program project public pull push put question quick quiet race radio rain raise range rate reach read
ready real reason record red region remember report rest result return rich ride right ring rise river road rock roll
room root round row rule run safe said same sand save say scale school science score sea search season seat second
section see seed sell send sense service set seven shape share sharp she ship shop short should show side sign simple
since single sit six size skill skin sky sleep slow small soft some song soon sort sound source south space special
speed spring square staff stage stand star start state station stay step stick still stone stop store story stream
street strong student study style subject such sun support surface sweet system table tail take talk task team tell
ten term test text than that the their them then there these they thin thing think third this those though thought
three through time today together too tool top total touch town track trade train travel tree trip true try turn two
type under unit until upon use value very view voice wait walk wall want warm was wash watch water wave way wear
weather week weight well went were west what wheel when where which while white who why wide wild will win wind window
winter wire with without woman wood word work world would write year yellow yes yet you young
"""

COMMON_WORDS = tuple(_WORDS.split())
