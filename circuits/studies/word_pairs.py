"""Word pairs for the default datasets of the studies. A language model wrote them, so they are model-labelled."""

from ..prompts.word_lists import CAPITALS as CAPITALS


def _parse_pairs(text: str) -> dict[str, str]:
    """Parse the entries of `text`. `a,b:c` maps both a and b to c, and an underscore encodes a space."""
    entries = (entry.replace("_", " ").split(":") for entry in text.split())
    return {key: value for keys, value in entries for key in keys.split(",")}


LANGUAGES = _parse_pairs("""
    France,Monaco:French Germany,Austria:German Italy:Italian Japan:Japanese Russia:Russian
    Spain,Mexico,Chile,Cuba,Colombia,Argentina,Venezuela,Uruguay,Honduras,Panama:Spanish Portugal,Brazil:Portuguese
    Egypt,Syria,Jordan,Libya,Yemen,Oman,Kuwait:Arabic Greece:Greek Poland:Polish Sweden:Swedish Norway:Norwegian
    Denmark:Danish Finland:Finnish Hungary:Hungarian Turkey:Turkish Thailand:Thai Vietnam:Vietnamese Iran:Persian
    Israel:Hebrew Romania,Moldova:Romanian Bulgaria:Bulgarian Serbia:Serbian Croatia:Croatian Iceland:Icelandic
    Australia,England,Barbados:English Cambodia:Khmer Bangladesh:Bengali Albania:Albanian Suriname:Dutch""")
CONTINENTS = _parse_pairs(
    """Kenya,Ghana,Senegal,Uganda,Nigeria,Mali,Chad,Angola,Zambia,Togo,Benin,Gabon,Namibia,Tunisia,
    Morocco,Ethiopia,Malawi:Africa Japan,Nepal,Laos,Vietnam,Mongolia,India,Thailand,Bhutan,Cambodia,Pakistan,Oman,
    Uzbekistan,Malaysia,Bangladesh:Asia France,Poland,Latvia,Austria,Portugal,Norway,Slovenia,Belgium,Albania,Estonia,
    Hungary,Croatia,Moldova,Ireland:Europe""".replace(",\n    ", ",")
)
STATE_CAPITALS = _parse_pairs("""
    Texas:Austin California:Sacramento Florida:Tallahassee Ohio:Columbus Georgia:Atlanta
    Colorado:Denver Arizona:Phoenix Oregon:Salem Idaho:Boise Hawaii:Honolulu Alaska:Juneau Massachusetts:Boston
    Illinois:Springfield Michigan:Lansing Tennessee:Nashville Virginia:Richmond Wisconsin:Madison Nebraska:Lincoln
    Kansas:Topeka Montana:Helena Maine:Augusta Maryland:Annapolis Kentucky:Frankfort Alabama:Montgomery
    Connecticut:Hartford Delaware:Dover Indiana:Indianapolis Mississippi:Jackson Vermont:Montpelier
    Wyoming:Cheyenne Pennsylvania:Harrisburg Louisiana:Baton_Rouge Nevada:Carson_City Iowa:Des_Moines""")
CITIES = _parse_pairs("""
    Lyon,Marseille,Bordeaux,Nantes,Lille:France Munich,Hamburg,Cologne,Dresden,Bremen:Germany
    Milan,Naples,Turin,Bologna,Genoa:Italy Seville,Bilbao,Barcelona,Zaragoza:Spain Osaka,Kyoto,Nagoya,Sapporo:Japan
    Shanghai,Wuhan,Chengdu,Harbin:China Mumbai,Chennai,Pune,Jaipur:India
    Toronto,Calgary,Winnipeg,Montreal:Canada Sydney,Brisbane,Adelaide:Australia
    Krakow,Gdansk,Poznan:Poland Porto,Coimbra:Portugal Zurich,Geneva,Basel:Switzerland
    Istanbul,Izmir:Turkey Lagos,Kano:Nigeria Karachi,Lahore:Pakistan Recife,Curitiba,Manaus:Brazil Antwerp,Ghent:Belgium
    Monterrey,Tijuana,Puebla:Mexico Gothenburg,Uppsala:Sweden Graz,Salzburg:Austria Mombasa:Kenya Aarhus:Denmark
    Tampere:Finland Trondheim:Norway Isfahan,Shiraz:Iran Luxor:Egypt Cusco:Peru Casablanca:Morocco""")
CURRENCIES = _parse_pairs("""
    Japan:yen Russia:ruble India,Pakistan,Nepal:rupee Mexico,Chile,Argentina,Colombia:peso
    France,Germany,Italy,Spain,Finland,Ireland,Portugal,Austria:euro Britain,Egypt:pound
    Canada,Australia,Singapore:dollar Switzerland:franc Thailand:baht Turkey:lira Israel:shekel Poland:zloty
    Hungary:forint Nigeria:naira Kenya,Uganda:shilling Iraq,Kuwait,Jordan:dinar Vietnam:dong Malaysia:ringgit
    Indonesia:rupiah""")
MANUFACTURERS = _parse_pairs("""
    iPhone,iPad,MacBook,iPod:Apple Xbox,Zune:Microsoft PlayStation,Walkman,Betamax:Sony
    Wii,Game_Boy,GameCube:Nintendo Corolla,Prius,Camry:Toyota Civic,Accord:Honda Mustang,Fiesta:Ford
    Kindle:Amazon Pentium,Xeon:Intel Dreamcast:Sega Passat,Jetta:Volkswagen Clio,Twingo:Renault Altima,Qashqai:Nissan
    Dreamliner:Boeing A380:Airbus Chromecast:Google Impreza:Subaru Elantra:Hyundai GeForce:Nvidia Punto:Fiat""")
ANTONYMS = _parse_pairs("""
    hot:cold big:small fast:slow high:low rich:poor strong:weak early:late good:bad happy:sad
    long:short full:empty wet:dry open:closed hard:soft heavy:light young:old clean:dirty loud:quiet
    thick:thin wide:narrow deep:shallow cheap:expensive safe:dangerous true:false alive:dead sweet:bitter smooth:rough
    tight:loose inner:outer major:minor public:private positive:negative""")
SYNONYMS = _parse_pairs("""
    big:large small:little fast:quick happy:glad begin:start end:finish buy:purchase choose:pick
    shut:close smart:clever angry:mad sick:ill rich:wealthy hard:difficult simple:easy speak:talk gift:present
    road:street stone:rock jump:leap shout:yell tired:weary scared:afraid fix:repair""")
HYPERNYMS = _parse_pairs("""
    sparrow,pigeon,crow,robin:bird salmon,trout,shark,tuna:fish oak,pine,birch,maple:tree
    rose,tulip,daisy,lily:flower pear,mango,peach,banana:fruit copper,zinc,tin,silver:metal tennis,rugby,hockey:sport
    hammer,wrench,chisel:tool""")
PAST_TENSES = _parse_pairs("""
    walk:walked play:played jump:jumped open:opened call:called help:helped go:went eat:ate see:saw
    take:took give:gave write:wrote run:ran sing:sang swim:swam drive:drove speak:spoke sleep:slept think:thought
    teach:taught fly:flew draw:drew win:won sit:sat stand:stood cook:cooked dance:danced travel:traveled""")
PLURALS = _parse_pairs("""
    cat:cats dog:dogs book:books car:cars tree:trees house:houses box:boxes city:cities child:children
    man:men woman:women foot:feet tooth:teeth mouse:mice knife:knives leaf:leaves baby:babies bus:buses
    bird:birds chair:chairs door:doors wolf:wolves story:stories key:keys river:rivers road:roads""")
COMPARATIVES = _parse_pairs("""
    big:bigger small:smaller fast:faster slow:slower high:higher low:lower long:longer
    short:shorter strong:stronger weak:weaker young:younger old:older rich:richer deep:deeper wide:wider
    cheap:cheaper hot:hotter cold:colder dark:darker easy:easier heavy:heavier good:better bad:worse safe:safer""")
SUCCESSORS = {
    word: successor
    for series in (
        "one two three four five six seven eight nine ten eleven twelve",
        "Monday Tuesday Wednesday Thursday Friday Saturday Sunday",
        "January February March April May June July August September October November December",
    )
    for word, successor in zip(series.split(), series.split()[1:], strict=False)
}
OCCUPATIONS = _parse_pairs("""
    treats_sick_patients:doctor flies_planes:pilot bakes_bread:baker grows_wheat:farmer
    defends_clients_in_court:lawyer fixes_engines:mechanic grades_homework:teacher fills_cavities:dentist
    mends_leaking_pipes:plumber writes_novels:writer serves_tables:waiter designs_buildings:architect
    shaves_beards:barber sews_suits:tailor catches_cod:fisherman solves_murders:detective""")
SYMPTOMS = _parse_pairs("""
    keeps_yawning:tired is_shivering:cold has_not_eaten_all_day:hungry asks_for_water:thirsty
    is_coughing_and_sneezing:sick slams_the_door:angry is_smiling_and_singing:happy hides_under_the_bed:scared
    cannot_find_the_way_home:lost owns_three_yachts:rich is_running_for_the_last_train:late
    came_in_from_the_rain:wet""")
